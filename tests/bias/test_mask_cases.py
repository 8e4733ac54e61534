"""The masks and errors recorded from xformers."""

import builtins
import json
from pathlib import Path

import pytest
import torch

from attn import bias

RECORDED = json.loads(Path(__file__).with_name("mask-cases.json").read_text())


def decode(value):
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tensor": data, "dtype": dtype}:
            return torch.tensor(data, dtype=getattr(torch, dtype))
        case {"zeros": shape}:
            return torch.zeros(shape)
        case {"class": name}:
            return getattr(bias, name)
        case dict():
            return {name: decode(item) for name, item in value.items()}
    return value


def build(case):
    cls = getattr(bias, case["class"])
    mask = (cls if case["constructor"] == "__init__" else getattr(cls, case["constructor"]))(**decode(case["kwargs"]))
    mask = mask[0] if isinstance(mask, tuple) else mask
    for step in case["chain"]:
        mask = getattr(mask, step["method"])(**decode(step["kwargs"]))
    return mask


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["id"])
def test_mask_matches_xformers(case):
    mask = build(case)
    assert type(mask) is getattr(bias, case["result_class"])
    seen = ~mask.materialize(case["shape"]).isneginf()
    assert ["".join(map(str, row)) for row in seen[(0,) * (seen.ndim - 2)].int().tolist()] == case["rows"]
    for name, value in case.get("k_seqinfo", {}).items():
        assert getattr(mask.k_seqinfo, name) == value


@pytest.mark.parametrize("case", RECORDED["errors"], ids=lambda case: case["id"])
def test_error_matches_xformers_and_is_a_value_error(case):
    with pytest.raises(getattr(builtins, case["raises"])) as raised:
        build(case)
    assert isinstance(raised.value, ValueError)
