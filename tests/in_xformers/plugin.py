"""The conftest.py of xformers' tests: the private names that only they use, a sample of them, and what must fail."""

import collections
import importlib
import math
import random
import re
import sys
import time
import types

import pytest
import torch
import torch.utils.flop_counter  # they use it without importing it
from xformers.ops import fmha, indexing, tree_attention

START, GPU = time.monotonic(), torch.cuda.is_available()
# These three have most of the cases, so a sample takes more of theirs.
WEIGHTS = dict.fromkeys(["test_forward", "test_backward", "test_logsumexp"], 8)
# By test id. docs/xformers.md has the same list.
DIFFERENCES = {
    r"test_unsupported_(cpu|dropout_combine)|test_flash_gqa_wrong_strides|test_f16_biasf32|test_f32_biasf16": (
        "it expects an error from a call that attn runs"
    ),
    r"test_merge_attention_with_compile": "it expects the backward pass of merge_attentions to raise",
    r"test_merge_training_zilch|test_paged_attention\[gappy-(128-.*-64|256-.*-(64|128))-\d+\]": (
        "the ValueError is in other words than it matches"
    ),
    r"test_dispatch_decoding": "it asks xformers' private dispatcher which kernel it would pick",
    r"test_flop_formula\[.*(causal|varseq)|test_mask_nonzeros": "attn counts FLOPs with no discount for a mask",
    r"test_merge_attentions_sharedinput\[gqa": "it expects the same bits from an expanded K and from a copy of it",
    r"test_triton_splitk_rowwise_fp8\[\d+-8-2-8192-64\]": "one result on the codes is too far from their 16-bit copy's",
}


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=12, help="of each test function, at random; 0 for all")
    parser.addoption("--seed", type=int, default=0, help="of that sample")
    parser.addoption("--seconds", type=float, default=math.inf, help="start no test after this long")
    parser.addoption("--their-biases", action="store_true", help="use xformers' attn_bias_utils in place of attn's")


def absent(*args, **kwargs):
    raise NotImplementedError("a private part of xformers")


def add_module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def pytest_configure(config):
    base = fmha.common.AttentionOpBase
    base._TEST_BATCH_SIZES, base._TEST_K = [1, 300 if GPU else 3], [32, 128]
    base.SUPPORTED_DEVICES = {"cuda" if GPU else "cpu"}
    base.SUPPORTED_DTYPES = base.SUPPORTED_DTYPES - {torch.float64}  # their reference is float32
    with_three_dimensions = type(None), fmha.LowerTriangularMask, torch.Tensor
    fmha.common._is_bias_type_supported_in_BMK = lambda kind: kind in with_three_dimensions
    fmha.common.pack_fp8_tensorwise_per_head = fmha.dispatch._dispatch_fw_priority_list = absent
    fmha._memory_efficient_attention_forward_requires_grad = lambda inp, op: op.apply(inp, True)
    tree_attention.use_triton_splitk_for_prefix = lambda *args: True
    indexing.ScaledIndexAddFw = indexing.IndexSelect = base
    add_module("xformers.utils", do_bench_cudagraph=lambda run, *args, **kwargs: (run(), 1.0)[1])
    add_module("xformers.ops.common", _get_storage_base=lambda tensor: tensor.untyped_storage().data_ptr())
    if not importlib.util.find_spec("scipy"):  # only the tests of ROCm's kernels call it
        add_module("scipy")
        add_module("scipy.stats", binomtest=absent)
    if config.getoption("their_biases"):
        for name in dir(fmha.attn_bias):
            if name.startswith("Paged"):
                getattr(fmha.attn_bias, name)._UNPAGED_TYPE = getattr(fmha.attn_bias, name.removeprefix("Paged"))
        sys.modules["xformers.attn_bias_utils"] = importlib.import_module(".attn_bias_utils", __package__)


def fits_a_cpu(item):
    """Whether it takes seconds and megabytes there, and not minutes and gigabytes."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for name, value in parameters.items():
        if name.endswith("B_Mq_Mkv_H_K_Kv"):
            return item.originalname != "test_cuda_streams" and math.prod(value[4:8]) < 3e6
    sizes = (parameters.get(name) for name in ("B", "Mkv", "MAX_T", "Mk", "padding", "dim"))
    return math.prod(size for size in sizes if isinstance(size, int)) <= 40_000


def pytest_collection_modifyitems(config, items):
    functions = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: item.nodeid):
        if GPU or fits_a_cpu(item):
            functions[item.path.name, item.originalname].append(item)
    rng, ranks = random.Random(config.getoption("seed")), {}
    for (_, name), cases in functions.items():
        weight = WEIGHTS.get(name, 1)
        rng.shuffle(cases)
        ranks |= {item: rank / weight for rank, item in enumerate(cases[: config.getoption("cases") * weight or None])}
    config.hook.pytest_deselected(items=[item for item in items if item not in ranks])
    # One case of every function comes first, so that a deadline costs depth and not breadth.
    items[:] = sorted(ranks, key=ranks.get)
    for item in items:
        for pattern, reason in DIFFERENCES.items():
            if re.match(pattern, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason))


def pytest_runtest_setup(item):
    if time.monotonic() - START > item.config.getoption("seconds"):
        pytest.skip("not reached")
    random.seed(item.nodeid)
    torch.manual_seed(0)


def pytest_runtest_teardown():
    if GPU:  # the workers share it
        torch.cuda.empty_cache()
