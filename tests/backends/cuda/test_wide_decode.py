"""The Hopper decoding kernel for many rows: how it compiles, and the paths that only it has."""

import pytest
import torch

import attn
from attn import QuantizedKV, dispatch, ops
from attn.backends.cuda.codings import Coding
from attn.backends.cuda.variants import Features
from attn.backends.cuda.wide_decode import WideDecode, with_stages
from attn.bias import SequenceMask, TopKMask
from tests.backends.cuda.compiling import PACKED
from tests.backends.cuda.test_compile import assert_clean
from tests.backends.cuda.test_decode import DENSE, PAGED
from tests.harness import DEVICE, GPU, check

PLAIN, FP8 = Coding(torch.bfloat16), Coding(torch.float8_e4m3fn)
MLA = {"head_dim": 576, "value_dim": 512}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "coding", "tiles"),
    [
        (MLA, PLAIN, {"run": 64}),
        (MLA | {"top_k": True}, FP8, {}),
        ({"left_bound": True, "alibi": True}, PLAIN, {"block_keys": 128}),
    ],
    ids=["mla", "mla_top_k_fp8", "window"],
)
def test_compiles_cleanly(nvrtc, features, coding, tiles):
    is_mla, features = "head_dim" in features, Features(**PACKED, **features)
    variant = WideDecode(features=features, key=coding, value=coding, value_in_key=is_mla, paged=True, **tiles)
    assert_clean(with_stages(variant))


@pytest.fixture
def taken():
    """By the one kernel, besides the reference that it is held to."""
    with dispatch.recording() as launches:
        yield
    assert {each.implementation for each in launches if each[1] != "reference"} in ({"cuda_wide_decode"}, {"cuda_topk"})


DRAFTS = PAGED.but(queries=(5, 16, 0, 1, 7, 2), heads=16)
CASES = {
    "drafts": DRAFTS,
    "pages_of_one": DRAFTS.but(page_size=1),
    "odd_heads": DRAFTS.but(heads=14, kv_heads=1),
    "tree": DRAFTS.but(queries=(50, 64, 0, 1, 7, 2)),
    "scores": DRAFTS.but(cache="paged_gappy", left=500, alibi=True, softcap=3.0, sinks=True, dtype=torch.float16),
    "many_heads": DENSE.but(heads=96, kv_heads=1),
    "groups": DENSE.but(heads=128, kv_heads=4, layout="BMGHK"),
    "head_dim_96_in_float32": DENSE.but(head_dim=96, value_dim=80, output_dtype=torch.float32),
    "head_dims_240_and_48": DRAFTS.but(head_dim=240, value_dim=48),
    "head_dims_32_and_160": DRAFTS.but(head_dim=32, value_dim=160),
    "hundreds_of_sequences": DRAFTS.but(queries=(3,) * 400, keys=tuple(n * 29 % 70 for n in range(400))),
}


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("spare", [0, 125] if GPU else [0])
@pytest.mark.parametrize("name", CASES)
def test_case(taken, name, spare):
    with ops.sparing_sms(spare):
        check(CASES[name], "split_k")


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("coded", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("listed", [0, 200], ids=["dense", "top_k"])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (128, 2)])
def test_mla(taken, heads, queries, listed, coded):
    torch.manual_seed(0)
    lengths = torch.tensor([1, 3000, 0, 65, 700], dtype=torch.int32, device=DEVICE)
    query, cache = (
        torch.randn(1, 5 * queries + 1, heads, 576, device=DEVICE),
        torch.randn(240, 64, 1, 576, device=DEVICE),
    )
    query, cache = 2 * query.bfloat16(), cache.to(torch.float8_e4m3fn)
    mask = SequenceMask(
        cu_seqlens_q=queries * torch.arange(6, dtype=torch.int32, device=DEVICE),
        key_lengths=lengths,
        block_tables=torch.randperm(240, device=DEVICE).int().view(5, -1),
        page_size=64,
        causal=True,
        max_seqlen_q=queries,
    )
    if listed:
        mask = mask + TopKMask(torch.randint(-50, 1000, (*query.shape[:2], listed), device=DEVICE))
    options = {"sinks": torch.randn(heads, device=DEVICE), "return_lse": True}
    exact = cache.double() / 2
    expected = attn.memory_efficient_attention(query.double(), exact, exact[..., :512], mask, **options)
    rows = cache if coded else exact.bfloat16()
    key, value = rows, rows[..., :512]
    if coded:
        key, value = (QuantizedKV(each, "fp8_e4m3", torch.full((), 0.5, device=DEVICE)) for each in (key, value))
    out, lse = attn.memory_efficient_attention(query, key, value, mask, **options)
    torch.testing.assert_close(out.double(), expected[0], atol=4e-3, rtol=1e-2)
    torch.testing.assert_close(lse.double(), expected[1], atol=1e-4, rtol=0)


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("page_size", [16, 64])
def test_many_heads_on_a_latent_cache_with_room_for_three_buffers(taken, page_size):
    torch.manual_seed(0)
    query, cache = (
        torch.randn(*shape, 384, dtype=torch.bfloat16, device=DEVICE) for shape in ((2, 1, 128), (20, page_size, 1))
    )
    mask = SequenceMask(
        key_lengths=torch.tensor([150, 33], dtype=torch.int32, device=DEVICE),
        block_tables=torch.randperm(20, device=DEVICE).int().view(2, -1),
        page_size=page_size,
    )
    expected = attn.memory_efficient_attention(query.double(), cache.double(), cache.double(), mask)
    out = attn.memory_efficient_attention(query, cache, cache, mask)
    torch.testing.assert_close(out.double(), expected, atol=4e-3, rtol=1e-2)


@pytest.mark.hopper
def test_a_list_for_each_head_never_reads_a_key_that_is_not_listed(taken):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 300, 8, 128, device=DEVICE), torch.randn(2, 2, 900, 2, 128, device=DEVICE)
    query, key, value = query.half(), key.half(), value.half()
    indices = 2 * torch.randint(-5, 460, (2, 300, 2, 100), dtype=torch.int32, device=DEVICE)
    indices[0, 7] = -1
    key[:, 1::2], value[:, 1::2] = torch.nan, torch.nan
    mask = attn.bias.LowerTriangularFromBottomRightMask() + TopKMask(indices)
    expected = attn.memory_efficient_attention(query.double(), key.double(), value.double(), mask)
    torch.testing.assert_close(
        attn.memory_efficient_attention(query, key, value, mask).double(), expected, atol=1e-3, rtol=2e-3
    )
