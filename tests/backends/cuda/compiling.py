"""What the compile tests of every card share: the features and widths that they try, and the check for spills."""

import os
import re

import torch

from attn.backends.cuda.variants import Bias, Features
from attn.jit import compiler
from attn.jit.nvrtc import load

PACKED = {"packed": True, "ragged": True}
FEATURES = {
    "plain": {},
    "packed_window": {**PACKED, "left_bound": True},
    "float16_dropout": {"element": torch.float16, "dropout": True},
    "bias": {"bias": Bias.TILED_BIAS},
    "softcap": {"softcap": True},
    "alibi": {"alibi": True},
    "gathered": {"bias": Bias.GATHERED_BIAS, "keep": True},
    "rule": {"rule": True},
    "sparse_key_bias": {"sparse_grain": 16, "bias": Bias.KEY_BIAS},
    "key_padding": {"key_keep": True},
    "all_tiles": {"rule": True, "sparse_grain": 128, "bias": Bias.TILED_BIAS, "key_keep": True, "dropout": True},
    "everything": {**PACKED, "softcap": True, "alibi": True, "dropout": True, "bias": Bias.GATHERED_BIAS, "keep": True},
}
WIDTHS = [(width, width) for width in (8, 40, 64, 72, 80, 96, 128, 160, 192, 256)] + [
    (192, 128),
    (32, 256),
    (256, 24),
    (200, 200),
]
EVERYTHING = os.environ.get("ATTN_COMPILE_ALL") == "1"


def features_of(widths, name, **more):
    return Features(head_dim=widths[0], value_dim=widths[1], **FEATURES[name] | more)


def assert_no_spills(variant):
    # Beside a driver NVRTC has a cache of its own, whose hits come with no log.
    uncached = ["--no-cache"] if load().version >= (12, 9) else []
    compiled = compiler.compile_source(variant.source(), *uncached)
    log = compiled.log
    # Long sums are set aside on the stack.
    spills = re.findall(r"(\d+) bytes spill" if vars(variant).get("long_sums") else r"(\d+) bytes (?:spill|stack)", log)
    assert spills, log
    assert set(spills) == {"0"}, log
    return compiled
