"""Real vLLM, in this process, on loopback and with usage statistics off. `make vllm` installs it and runs these."""

import os
import sys
import tempfile
from pathlib import Path

import torch

if os.environ.get("ATTN_TEST_VLLM") != "1":
    collect_ignore_glob = ["*"]
else:
    _home = tempfile.TemporaryDirectory()
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        VLLM_CACHE_ROOT=_home.name,
        VLLM_CONFIG_ROOT=_home.name,
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM, finding no driver, turns Triton's interpreter off
        sys.path.insert(0, str(Path(__file__).with_name("plugin")))
