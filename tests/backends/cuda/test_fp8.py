"""The parts of the 8-bit forward pass: the quantizer's operands, the kernel's argument, and what compiles."""

import pytest
import torch

from attn.backends.cuda import fp8, fp8_tiles, quantize
from attn.backends.cuda.variants import SHARED_LIMIT, Features
from attn.backends.reference import fp8 as emulation
from attn.core import blockscaled
from attn.core.mask import MaskSpec
from attn.core.problem import Outputs, Problem
from tests.backends.cuda import without_gpu
from tests.backends.cuda.compiling import PACKED
from tests.backends.cuda.test_compile import assert_clean
from tests.harness import DEVICE


def table(*numbers, device=DEVICE):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def packed(*starts, device=DEVICE):
    starts = table(*starts, device=device)
    return MaskSpec(q_starts=starts, k_starts=starts, k_cumulative=True)


def quantized(kernels, query, key, value, mask, precision):
    blocks = blockscaled.empty_key_blocks(key, value, mask, precision)
    rows = blockscaled.empty_query_rows(query, blocks.keys.dtype)
    for part in (*blocks, *rows):
        part.view(torch.uint8).zero_()
    problem = Problem(query, key, value, mask, 1.0)
    kernels.quantize_keys(problem, blocks)
    kernels.quantize_queries(problem, blocks, rows)
    return rows, blocks


@pytest.mark.target("sm_90")
@pytest.mark.parametrize(
    ("batch", "groups", "head_dim", "dtype", "precision", "mask"),
    [
        (2, 2, 128, torch.bfloat16, "fp8", MaskSpec),
        (1, 1, 256, torch.bfloat16, "int8_fp8", lambda: packed(0, 140, 140, 141, 143, 290)),
        (2, 1, 64, torch.float16, "fp8", lambda: MaskSpec(k_starts=table(0, 170), k_lengths=table(129, 130))),
        (2, 1, 64, torch.float16, "fp8", lambda: MaskSpec(9, 0, False, 3, table(140, -200))),
        (1, 1, 64, torch.float16, "fp8", lambda: packed(0, 290, 300)._replace(left=9, q_starts=table(0, 5, 300))),
    ],
    ids=["dense", "packed", "padded", "offsets", "window"],
)
def test_the_quantizer_agrees_with_the_emulation(batch, groups, head_dim, dtype, precision, mask):
    torch.manual_seed(0)
    inputs = [torch.randn(batch, 300, groups, heads, head_dim).add(1).to(DEVICE, dtype) for heads in (2, 1, 1)]
    inputs[2][:, 128:256] = 0
    ours, theirs = (quantized(kernels, *inputs, mask(), precision) for kernels in (fp8, emulation))
    for part, expected in zip((*ours[0], *ours[1]), (*theirs[0], *theirs[1]), strict=True):
        if part.itemsize == 1:  # a sum in another order moves the odd number across a rounding boundary
            assert (part.float() != expected.float()).float().mean() < 2e-3
        else:
            torch.testing.assert_close(part, expected, rtol=1e-4, atol=1e-3)


def test_values_lie_in_the_order_in_which_a_thread_holds_probabilities():
    value = torch.arange(16.0).repeat(8).view(1, 128, 1, 1, 1).expand(-1, -1, 1, 1, 64)
    _, blocks = quantized(emulation, value, value, value, MaskSpec(), "fp8")
    stored = (blocks.values.float() * blocks.scales[1])[0, 0, 0, 0, 0, 16:32]
    assert stored.argsort(stable=True).argsort().tolist() == [2 * t + j for t in range(4) for j in (0, 1, 8, 9)]


def test_the_kernel_is_told_where_everything_is(monkeypatch):
    started = without_gpu.pretend(monkeypatch.setattr)
    query, key, value = (torch.zeros(2, 300, 1, heads, 256 >> i) for i, heads in ((1, 4), (1, 2), (2, 2)))
    query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
    rows, blocks = quantized(emulation, query, key, value, MaskSpec(), "fp8")
    outputs = Outputs(query.new_empty(2, 300, 1, 4, 64), torch.empty(2, 1, 4, 300))
    fp8.attend(Problem(query, key, value, MaskSpec(), 0.1), rows, blocks, outputs)

    def strided(*path):
        return [started[0].field(*path, name) for name in ("data", "batch_stride", "row_stride", "head_stride")]

    assert strided("k", "codes", "tensor") == [blocks.keys.data_ptr(), 2 * 384 * 128, 128, 384 * 128]
    assert strided("v", "scales") == [blocks.scales[1].data_ptr(), 24, 4, 12]
    assert strided("row_terms") == [rows.terms.data_ptr(), 9600, 8, 2400]
    assert started[0].field("lse") == outputs.lse.data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "integer_scores", "out_type"),
    [
        (Features(), False, torch.bfloat16),
        (Features(head_dim=64, value_dim=64, softcap=True), True, torch.float32),
        (Features(head_dim=256, value_dim=256, left_bound=True, **PACKED), True, torch.bfloat16),
    ],
    ids=["d128", "d64_softcap", "d256_packed_window"],
)
def test_the_kernels_compile_cleanly(nvrtc, features, integer_scores, out_type):
    for raw_queries in {False, features.head_dim <= fp8_tiles.WIDEST_RAW}:
        assert_clean(fp8_tiles.choose(features, integer_scores, out_type, features.softcap, raw_queries))
    assert_clean(quantize.choose(features, integer_scores))


@pytest.mark.parametrize("head_dim", blockscaled.HEAD_DIMS)
@pytest.mark.parametrize("value_dim", blockscaled.HEAD_DIMS)
def test_every_choice_fits_shared_memory(head_dim, value_dim):
    features = Features(head_dim=head_dim, value_dim=value_dim)
    assert fp8_tiles.choose(features, False, torch.bfloat16, False).shared_bytes <= SHARED_LIMIT
