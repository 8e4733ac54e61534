"""The Hopper decoding kernel: which calls it takes, how it compiles, and the paths that only it has."""

import itertools

import pytest
import torch

import attn
from attn import QuantizedKV, dispatch, ops
from attn.backends.cuda import decode as decode_pass
from attn.backends.cuda import decode_tiles
from attn.backends.cuda.codings import Coding
from attn.backends.cuda.decode_tiles import Outline
from attn.backends.cuda.variants import SHARED_LIMIT, Features
from attn.core.mask import MaskSpec
from attn.core.problem import Coefficients, Problem
from tests.backends.cuda.test_compile import assert_clean
from tests.harness import DEVICE, GPU, Case, check
from tests.harness.recipes import as_is, by, check_recipe

PLAIN, INT8, FP8 = (Coding(dtype) for dtype in (torch.bfloat16, torch.int8, torch.float8_e4m3fn))
INT4 = Coding(torch.uint8, 1, torch.float16)
SERVER = {"packed": True, "ragged": True, "left_bound": True}


def variant(key=PLAIN, value=PLAIN, rows=4, width=128, **features):
    features = Features(head_dim=width, value_dim=width, **SERVER, **features)
    return decode_tiles.choose(features, key, value, rows, Outline(sinks=True, paged=True))


VARIANTS = {
    "plain": variant(),
    "wide": variant(rows=16, width=256),
    "narrow_with_scores": variant(rows=16, width=64, softcap=True, alibi=True),
    "rolled": variant(rows=16, width=240),
    "int8_fp8": variant(INT8, FP8),
    "rolled_codes": variant(INT8, FP8, rows=16, width=96),
    "fp8_by_token": variant(*[FP8._replace(groups=1)] * 2, rows=16),
    "int4": variant(INT4, INT4),
    "32_rows": variant(INT8, FP8, rows=32),
    "32_rows_with_scores": variant(*[FP8._replace(groups=1)] * 2, rows=32, softcap=True, alibi=True),
    "64_rows_in_groups": variant(*[INT4._replace(groups=4)] * 2, rows=64),
    "int4_in_groups": variant(*[INT4._replace(groups=4)] * 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_compiles_cleanly(nvrtc, name):
    assert_clean(VARIANTS[name])


def test_every_choice_fits_shared_memory():
    codings = PLAIN, INT8, INT4, INT8._replace(groups=1), INT4._replace(groups=2)
    sides = [(coding, width) for coding in codings for width in decode_tiles.widths(coding)]
    for (key, head_dim), (value, value_dim) in itertools.product(sides, sides):
        features = Features(head_dim=head_dim, value_dim=value_dim)
        for rows in range(8, decode_tiles.most_rows(head_dim, value_dim, key, value) + 1, 8):
            assert decode_tiles.choose(features, key, value, rows, Outline()).shared_bytes <= SHARED_LIMIT


@pytest.mark.parametrize(
    ("scale", "coding"),
    [
        (torch.ones(2, 1).expand(3, 5, 1, 2, 1), INT8),
        (torch.ones(3, 5, 1, 2, 1), INT8._replace(groups=1)),
        (torch.ones(3, 5, 1, 2, 1).half(), Coding(torch.int8, 1, torch.float16)),
        (torch.ones(3, 5, 1, 3, 1).half()[:, :, :, :2], None),  # rows start in either half of a word
        (torch.ones(3, 5, 1, 2, 2), None),
    ],
)
def test_it_takes_only_coefficients_that_it_can_copy(scale, coding):
    query, codes = torch.zeros(3, 1, 1, 2, 64).bfloat16(), torch.zeros(3, 5, 1, 2, 64, dtype=torch.int8)
    value = query.expand(-1, 5, -1, -1, -1)
    problem = Problem(query, codes, value, MaskSpec(), 1.0, key_coefficients=Coefficients(scale, None))
    refused = any(decode_pass.refusals(problem, query))
    assert (None if refused else decode_pass.variant_for(problem, query).key) == coding


@pytest.mark.parametrize(("kv_heads", "blocks", "columns"), [(8, 132, 8), (40, 132, 10), (1, 132, 1), (8, 3, 1)])
def test_columns_leave_few_blocks_idle(kv_heads, blocks, columns):
    assert decode_pass.columns_for(kv_heads, blocks) == columns


@pytest.fixture
def on_the_cuda_kernel():
    with dispatch.recording() as launches:
        yield
    assert {launch.implementation for launch in launches} - {"reference"} == {"cuda_decode"}


DENSE = Case(queries=1, keys=3001, batch=3, heads=8, kv_heads=2, head_dim=128, gradients=())
PAGED = DENSE.but(batch=1, queries=(1, 2, 0, 1, 1, 2), keys=(1, 2500, 9, 0, 70, 1111), cache="paged", right=0)
CASES = {
    "dense": DENSE,
    "one_kv_head": DENSE.but(batch=1, kv_heads=1, keys=9000),
    "more_heads_than_blocks": DENSE.but(batch=2, heads=139, kv_heads=139, keys=150),
    "groups": DENSE.but(layout="BMGHK"),
    "expanded": DENSE.but(layout="expanded"),
    "paged": PAGED,
    "pages_of_48": PAGED.but(page_size=48),
    "padded_window": PAGED.but(cache="padded", left=700),
    "hundreds_of_sequences": PAGED.but(queries=(1,) * 400, keys=tuple(n * 29 % 70 for n in range(400))),
    "gappy_window": PAGED.but(cache="paged_gappy", left=500),
    "sixteen_rows": PAGED.but(queries=(4, 3, 0, 1, 1, 2), alibi=True, softcap=3.0, sinks=True, left=1200),
    "wide": PAGED.but(head_dim=256, dtype=torch.float16),
    "head_dims_144_and_80": PAGED.but(head_dim=144, value_dim=80, left=300),
    "head_dim_96_on_too_many_keys_for_the_wide_kernel": DENSE.but(
        batch=1, kv_heads=1, keys=33000, head_dim=96, dtype=torch.float16
    ),
    "head_dims_16_and_48": DENSE.but(head_dim=16, value_dim=48),
    "head_dims_192_and_160": DENSE.but(head_dim=192, value_dim=160, queries=4, keys=700),
    "narrow_values_in_float32": DENSE.but(value_dim=64, output_dtype=torch.float32),
}


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("spare", [0, 125] if GPU else [0])
@pytest.mark.parametrize("name", CASES)
def test_case(on_the_cuda_kernel, name, spare):
    with ops.sparing_sms(spare):
        check(CASES[name], "split_k")


@pytest.mark.hopper
def test_query_starts_that_descend_cannot_overflow_the_shares(on_the_cuda_kernel):
    """Every other sequence claims all rows. Their steps would pass 2^32."""
    count, table = 1100, {"dtype": torch.int32, "device": DEVICE}
    mask = attn.bias.SequenceMask(
        cu_seqlens_q=torch.arange(count + 1, **table),
        key_lengths=torch.full((count,), 1 << 17, **table),
        block_tables=torch.zeros(count, 1 << 13, **table),
        page_size=16,
    )
    mask.cu_seqlens_q.remainder_(2).mul_(count)
    query = torch.ones(1, count, 8, 64, dtype=torch.bfloat16, device=DEVICE)
    cache, out = query.new_ones(4, 16, 1, 64), torch.zeros_like(query)
    attn.memory_efficient_attention(query, cache, cache, mask, out=out, op="split_k")
    assert out.isnan().all()


def halved(quantize):
    def quantize_and_halve(tensor):
        kv = quantize(tensor)
        return QuantizedKV(kv.codes, kv.format, kv.scale.bfloat16())

    return quantize_and_halve


GAPPY = CASES["gappy_window"]
DRAFTS = CASES["sixteen_rows"].but(queries=(7, 8, 0, 1, 4, 5))
RECIPES = {
    "int8_fp8_by_head": (GAPPY, by("int8", "head"), by("fp8_e4m3", "head")),
    "fp8_int8_by_layer": (PAGED.but(dtype=torch.float16), by("fp8_e4m3", "layer"), by("int8", "layer")),
    "fp8_by_token": (CASES["sixteen_rows"], by("fp8_e4m3"), halved(by("fp8_e4m3"))),
    "int8_by_token": (PAGED.but(cache="padded", head_dim=64), halved(by("int8")), by("int8")),
    "int4": (GAPPY, by("int4"), by("int4")),
    "int4_in_groups": (PAGED.but(cache="padded"), by("int4", groups=4), by("int4", groups=4)),
    "int4_by_head": (PAGED.but(dtype=torch.float16, head_dim=256), by("int4", "head", 8), as_is),
    "int4_in_sixteen_rows": (CASES["sixteen_rows"], by("int4", groups=2), by("int4")),
    "32_rows": (DRAFTS, by("fp8_e4m3", "head"), by("fp8_e4m3", "head")),
    "32_dense_rows": (DENSE.but(queries=8, right=0), by("int8"), by("fp8_e4m3")),
    "64_rows": (DRAFTS.but(queries=(16, 9, 0, 1, 4, 13), cache="paged_gappy"), by("int8"), by("fp8_e4m3")),
    "int4_in_64_rows": (DENSE.but(batch=1, queries=15, head_dim=64), by("int4"), by("int4")),
    "head_dims_96_and_160": (GAPPY.but(head_dim=96, value_dim=160), by("int8"), by("fp8_e4m3")),
    "head_dims_32_and_96_in_32_rows": (DRAFTS.but(head_dim=32, value_dim=96), by("fp8_e4m3"), by("int8", "head")),
    "int4_at_head_dim_192": (PAGED.but(head_dim=192), by("int4", groups=2), by("int4")),
    "int4_values_alone": (PAGED.but(head_dim=64), as_is, by("int4", groups=2)),
}


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("name", RECIPES)
def test_codes(on_the_cuda_kernel, name):
    check_recipe(*RECIPES[name], "split_k")


@pytest.mark.hopper
@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "code_dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("int8", torch.int8)])
def test_all_256_codes(on_the_cuda_kernel, format, code_dtype, dtype, by_token):
    """Each code has a head to itself, whose one key gives it back as the output and as the LSE."""
    codes = torch.zeros(256, 64, dtype=torch.uint8, device=DEVICE)
    heads = torch.arange(256, device=DEVICE)
    codes[heads, heads % 61] = heads.to(torch.uint8)
    codes = codes.expand(2, 1, 256, 64).contiguous().view(code_dtype)
    kv = QuantizedKV(codes, format, torch.ones((2, 1, 256, 1) if by_token else (), device=DEVICE))
    query = torch.ones(2, 1, 256, 64, dtype=dtype, device=DEVICE)
    out, lse = attn.memory_efficient_attention(query, kv, kv, scale=1.0, return_lse=True, op="split_k")

    values = codes.cpu().float()[0, 0]
    sums = values.sum(1)
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(lse.cpu()[0, :, 0], sums, **exactly)
    torch.testing.assert_close(out.cpu().float()[0, 0], values.masked_fill(sums.isnan()[:, None], torch.nan), **exactly)


@pytest.mark.hopper
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_queries_and_int4_features_beyond_float16(on_the_cuda_kernel, size):
    generator = torch.Generator().manual_seed(0)
    query = (torch.randn(1, 1, 8, 128, generator=generator) * size).to(DEVICE, torch.bfloat16)
    codes = torch.randint(256, (1, 100, 2, 64), generator=generator, dtype=torch.uint8).to(DEVICE)
    largest = torch.full((1, 100, 2, 1), 65504, dtype=torch.float16, device=DEVICE)
    kv, scale = QuantizedKV(codes, "int4", largest, largest), 3e-7 / size
    numbers = kv.dequantize(torch.float64)
    expected = attn.memory_efficient_attention(query.double(), numbers, numbers, scale=scale)
    out = attn.memory_efficient_attention(query, kv, kv, scale=scale, op="split_k")
    torch.testing.assert_close(out.double(), expected, atol=0, rtol=1e-2)
