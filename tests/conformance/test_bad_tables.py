"""Tables that cannot describe the tensors raise where the host reads them, and elsewhere make their rows NaN."""

import math
from unittest import mock

import pytest
import torch

import attn
from attn import bias
from tests.harness import BACKENDS, DEVICE, GPU
from tests.harness.case import HALF

KERNELS = [name for name in BACKENDS if name != "reference"]
WIDTH, PAGE, HUGE = 64, 16, 2**31 - 1
EVERY_ROW = range(9)


def table(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def mask_of(**fields):
    return bias.SequenceMask(**{name: table(it) if isinstance(it, list) else it for name, it in fields.items()})


def attend(mask, backend, rows=9, keys=96, seed=0, **options):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    query = torch.randn(1, rows, 2, WIDTH, generator=generator, device=DEVICE).to(HALF)
    key, value = torch.randn(2, 1, keys, 1, WIDTH, generator=generator, device=DEVICE).to(HALF)
    out = torch.full_like(query, 7)
    _, lse = attn.memory_efficient_attention(query, key, value, mask, op=backend, out=out, return_lse=True, **options)
    return out[0], lse[0].T


PACKED = {"cu_seqlens_q": [0, 2, 6, 9], "cu_seqlens_k": [0, 30, 60, 96]}
GAPPY = {"cu_seqlens_q": [0, 2, 6, 9], "key_starts": [0, 30, 60], "key_lengths": [20, 30, 36]}
PAGED = {"cu_seqlens_q": [0, 2, 6, 9], "key_lengths": [20, 30, 32], "block_tables": [[0, 1], [2, 3], [4, 5]]}
PAGED |= {"page_size": PAGE, "causal": True}
# A sound mask, what spoils it, the rows that this concerns, and the words of the error.
SPOILED = {
    "no 0": (PACKED, {"cu_seqlens_q": [1, 2, 6, 9]}, EVERY_ROW, "start with 0"),
    "not summed": (PACKED, {"cu_seqlens_q": [0, 4, 3, 2]}, EVERY_ROW, "running total"),
    "padded with zeros": (PACKED, {"cu_seqlens_q": [0, 2, 9, 0]}, EVERY_ROW, "running total"),
    "overlapping": (PACKED, {"cu_seqlens_q": [0, 6, 3, 9]}, EVERY_ROW, "running total"),
    "too many queries": (PACKED, {"cu_seqlens_q": [0, 2, 9, 12]}, EVERY_ROW, "12 rows of query"),
    "wild queries": (PACKED, {"cu_seqlens_q": [0, HUGE, -HUGE, 9]}, EVERY_ROW, "running total"),
    "keys not summed": (PACKED, {"cu_seqlens_k": [0, 36, 30, 30]}, EVERY_ROW, "cu_seqlens_k"),
    "too many keys": (PACKED, {"cu_seqlens_k": [0, 30, 60, 97]}, range(6, 9), "key has 96 rows"),
    "into the next": (PACKED | {"key_lengths": [9, 9, 9]}, {"key_lengths": [9, 31, 9]}, range(2, 6), "end at 60"),
    "negative start": (GAPPY, {"key_starts": [-1, 30, 60]}, range(2), "negative"),
    "negative length": (GAPPY, {"key_lengths": [20, -1, 36]}, range(2, 6), "descend"),
    "wild length": (GAPPY, {"key_lengths": [20, HUGE, 36]}, range(2, 6), "key has 96 rows"),
    "past the table": (PAGED, {"key_lengths": [20, 33, 32]}, range(2, 6), "holds 32 keys"),
    "page -1": (PAGED, {"block_tables": [[0, 1], [-1, 3], [4, 5]]}, range(2, 6), r"block_tables\[1, 0\] is -1"),
    "page past the cache": (PAGED, {"block_tables": [[0, 1], [2, 3], [4, 6]]}, range(6, 9), "pages 0 to 5"),
}


@pytest.mark.parametrize("backend", ["reference"] if GPU else BACKENDS)
@pytest.mark.parametrize("name", SPOILED)
def test_the_host_names_the_cause(name, backend):
    sound, change, _, words = SPOILED[name]
    if backend == "rocm_qr" and "block_tables" in sound:
        backend = None
    with pytest.raises(ValueError, match=words):
        attend(mask_of(**sound | change), backend)


@pytest.mark.parametrize("name", SPOILED)
def test_materialize_names_the_cause(name):
    sound, change, _, words = SPOILED[name]
    with pytest.raises(ValueError, match=words):
        mask_of(**sound | change).materialize((9, 96))


def as_on_a_gpu():
    return mock.patch("attn.core.problem.Problem.read_tables")


def assert_nan_in(rows, results, expected):
    concerned = torch.tensor([row in rows for row in EVERY_ROW], device=DEVICE)
    for result, clean in zip(results, expected, strict=True):
        assert result[concerned].isnan().all()
        torch.testing.assert_close(result[~concerned], clean[~concerned])


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, each) for name in SPOILED for each in KERNELS if each != "rocm_qr" or "page_size" not in SPOILED[name][0]],
)
def test_kernels_make_the_rows_nan(name, backend):
    sound, change, rows, _ = SPOILED[name]
    with as_on_a_gpu():
        assert_nan_in(rows, attend(mask_of(**sound | change), backend), attend(mask_of(**sound), backend))


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["no 0", "overlapping", "too many keys", "into the next"])
def test_fp8_makes_the_rows_nan(name):
    sound, change, rows, _ = SPOILED[name]
    assert_nan_in(rows, *(attend(mask_of(**fields), None, precision="fp8") for fields in (sound | change, sound)))


@pytest.mark.parametrize("backend", KERNELS)
def test_a_length_that_outgrows_its_padding(backend):
    mask = bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 4, 3], 32, [9, 32, 9], device=DEVICE)
    clean = attend(mask, backend)
    mask.k_seqinfo.seqlen[1] += 1
    with as_on_a_gpu():
        assert_nan_in(range(2, 6), attend(mask, backend), clean)


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each != "rocm_qr"])
def test_a_servers_padding_is_legal(backend):
    """Sequences with no query, whatever their entries; rows past the last; freed pages behind the window."""
    padded = {"cu_seqlens_q": [0, 2, 2, 6, 6], "key_lengths": [40, -5, 20, HUGE], "window_left": 6}
    padded["block_tables"] = [[-1, HUGE, 1], [-1, -1, -1], [2, 3, -1], [0, 0, 0]]
    plain = {"cu_seqlens_q": [0, 2, 6], "key_lengths": [40, 20], "window_left": 6}
    plain["block_tables"] = [[0, 0, 1], [2, 3, 0]]
    results, expected = attend(mask_of(**PAGED | padded), backend), attend(mask_of(**PAGED | plain), "reference")
    torch.testing.assert_close(results, expected, atol=2e-2, rtol=2e-2)
    assert not results[0][6:].any() and (results[1][6:] == -math.inf).all()


def test_a_bias_narrower_than_a_paged_sequence():
    narrow = torch.zeros(1, 24, device=DEVICE)
    with pytest.raises(ValueError, match="24 columns"):
        attend(mask_of(**PAGED) + narrow, "reference")
    with pytest.raises(ValueError, match="does not broadcast"):
        attend(mask_of(**PAGED | {"key_lengths": None}) + narrow, None)
    listed = bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([9], [30], table([[0, 1]]), PAGE)
    with pytest.raises(ValueError, match="24 columns"):
        attend(listed + narrow, None)
