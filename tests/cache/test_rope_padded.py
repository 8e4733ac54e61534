import math

import pytest
import torch

from attn.bias import BlockDiagonalCausalWithOffsetPaddedKeysMask, LowerTriangularMask
from attn.cache import _rope_padded, rope_padded
from tests.cache.plain import assert_near, lost, random, turned
from tests.harness.case import DEVICE

FEATURES, PADDING = 16, 10
NEW, LENGTHS = [2, 0, 1, 3], [5, 4, 10, 3]
KEYS, SLOTS = [3, 4, 9, 0, 1, 2], [3, 4, 29, 30, 31, 32]
FREQUENCIES = 10000.0 ** (-torch.arange(0, FEATURES, 2).double() / FEATURES)


def arguments(device="cpu"):
    mask = BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(NEW, PADDING, LENGTHS, device=device)
    xq, xk, xv = random(1, sum(NEW), 8, FEATURES, device=device).split([4, 2, 2], 2)
    cache_k, cache_v = torch.zeros(2, 1, len(NEW) * PADDING, 2, FEATURES, device=device)
    return {"xq": xq, "xk": xk, "xv": xv, "cache_k": cache_k, "cache_v": cache_v, "attn_bias": mask}


def assert_appended(given, out, positions, frequencies=FREQUENCIES, interleaved=True, slots=SLOTS):
    assert_near(out[0], turned(given["xq"][0], positions, frequencies, interleaved))
    keys, values = torch.zeros(2, *given["cache_k"].shape[1:], dtype=torch.float64)
    keys[slots], values[slots] = (
        turned(given["xk"][0], positions, frequencies, interleaved),
        given["xv"][0].cpu().double(),
    )
    assert_near(given["cache_k"][0], keys)
    assert_near(given["cache_v"][0], values, 0)


def test_defaults(device):
    given = arguments(device)
    assert_appended(given, rope_padded(**given), KEYS)


def test_a_theta_that_changes_with_the_length_does_not_pile_up(device, monkeypatch):
    monkeypatch.setattr(_rope_padded, "_frequencies", {})
    monkeypatch.setattr(_rope_padded, "CAPACITY", 1)
    for theta in (500.0, 501.0, 10000.0):
        given = arguments(device)
        out = rope_padded(**given, theta=theta)
    assert_appended(given, out, KEYS)
    assert [spectrum.theta for spectrum, _ in _rope_padded._frequencies] == [500.0]


def test_first_positions_halves_and_linear_scale(device):
    given, first = arguments(device), torch.tensor([100, 7, 0, 20], dtype=torch.int32, device=device)
    out = rope_padded(**given, first_seqpos=first, adjacents=False, linear_scale=4.0)
    assert_appended(given, out, [103, 104, 9, 20, 21, 22], FREQUENCIES / 4, interleaved=False)


def test_listed_positions_dynamic_scaling_and_float64(device):
    given, positions = arguments(device), [5, 123_456_789, 0, 8, 8, 70_000]
    frequencies = FREQUENCIES.clone()
    for pair, frequency in enumerate(FREQUENCIES.tolist()):
        turns = 8192 * frequency / (2 * math.pi)
        smooth = 0 if turns < 1 else 1 if turns > 32 else (turns - 1) / 31
        frequencies[pair] = smooth * frequency + (1 - smooth) * frequency / 16
    out = torch.empty_like(given["xq"])
    options = {"use_dynamic_scaling": True, "internal_dtype": "f64", "seqpos": torch.tensor(positions, device=device)}
    assert rope_padded(**given, **options, out_q=out) is out
    assert_appended(given, out, positions, frequencies)


def test_groups_with_expanded_heads(device):
    given = arguments(device)
    expanded = {name: given[name].unsqueeze(3).expand(-1, -1, 2, 2, -1) for name in ("xk", "xv", "cache_k", "cache_v")}
    out = rope_padded(**given | expanded | {"xq": given["xq"].unflatten(2, (2, 2))})
    assert_appended(given, out.flatten(2, 3), KEYS)


@pytest.mark.parametrize(
    "lengths", [[1, 4, 10, 3], [5, 4, 10, 0], [5, 4, 11, 3], [-(2**31), 4, 10, 3], [5, 4, 10, 2**31 - 1]]
)
def test_bad_lengths_on_the_device_are_reported_and_stay_inside_their_sequence(device, lengths):
    given = arguments(device)
    given["attn_bias"].k_seqinfo.seqlen.copy_(torch.tensor(lengths))
    with lost("must count its new tokens and fit in its padding"):
        rope_padded(**given)
    for rows, own in zip(given["cache_v"][0].split(PADDING), given["xv"][0].split(NEW), strict=True):
        assert torch.isin(rows[rows != 0], own).all()


def test_lengths_that_the_host_knows_are_refused_at_once():
    given = arguments(DEVICE)
    given["attn_bias"].k_seqinfo.from_seqlens_padded_inplace([5, 4, 10, 2])
    with pytest.raises(ValueError, match="sequence 3 has 3 new tokens and length 2"):
        rope_padded(**given)
    assert not given["cache_v"].any()


def test_an_idle_decode_is_padding(device):
    given = arguments(device)
    given["attn_bias"].k_seqinfo.from_seqlens_padded_inplace([5, 0, 0, 3])
    rope_padded(**given)
    assert given["cache_v"][0, :, 0, 0].nonzero().flatten().tolist() == [3, 4, 30, 31, 32]


def test_compiles():
    given = arguments()
    assert_appended(given, torch.compile(rope_padded, fullgraph=True, backend="aot_eager")(**given), KEYS)


@pytest.mark.gpu
@pytest.mark.parametrize("theta", [10000.0, 777.0], ids=["known", "first seen in the graph"])
def test_a_graph_follows_lengths_changed_in_place(theta):
    given, graph = arguments("cuda"), torch.cuda.CUDAGraph()
    rope_padded(**arguments("cuda"))
    with torch.cuda.graph(graph):
        out = rope_padded(**given, theta=theta)
    given["attn_bias"].k_seqinfo.seqlen[0] = 7
    graph.replay()
    frequencies = FREQUENCIES ** math.log(theta, 10000)
    assert_appended(given, out, [5, 6, *KEYS[2:]], frequencies, slots=[5, 6, *SLOTS[2:]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_bias": LowerTriangularMask()}, "must be a BlockDiagonalPaddedKeysMask"),
        ({"first_seqpos": torch.arange(4), "seqpos": torch.arange(6)}, "not both"),
        ({"first_seqpos": torch.arange(6)}, r"first_seqpos must be int32 or int64 \[4\]"),
        ({"xq": torch.zeros(1, 6, 4, FEATURES, requires_grad=True)}, "requires_grad"),
        ({"xq": torch.zeros(2, 3, 4, FEATURES)}, r"xq must be \[1, M"),
        ({"cache_k": torch.zeros(1, 30, 2, FEATURES)}, "30"),
        ({"internal_dtype": "f16"}, "internal_dtype"),
        ({"linear_scale": 0}, "linear_scale must be positive"),
        ({"use_dynamic_scaling": True, "dynamic_high_freq_factor": 1.0}, "must exceed"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        rope_padded(**arguments() | changes)
