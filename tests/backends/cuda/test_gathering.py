"""Hopper's forward kernel on keys and values that TMA cannot bring: 8-bit codes, and pages of any size."""

import pytest
import torch

import attn
from attn import QuantizedKV, ops
from attn.backends.cuda import key_copies
from tests.conformance.test_bad_tables import as_on_a_gpu
from tests.harness import DEVICE, Case, check
from tests.harness.recipes import as_is, by, check_recipe

pytestmark = pytest.mark.target("sm_90")

PAGED = Case(queries=(200, 1, 0, 30), keys=(700, 257, 9, 0), kv_heads=1, head_dim=128, cache="paged", right=0)
PAGED = PAGED.but(page_size=1, gradients=())
DENSE = Case(queries=140, keys=400, batch=2, head_dim=128, gradients=())
CASES = {
    "pages_of_one": PAGED,
    "pages_of_seven_behind_a_window": PAGED.but(page_size=7, left=150, head_dim=72, sinks=True),
    "starting_within_a_page": PAGED.but(cache="paged_gappy", page_size=16, head_dim=256),
    "bias_and_dropout": PAGED.but(bias="qk", p=0.2, head_dim=64, value_dim=40),
    "listed_blocks": PAGED.but(blocks="qk", head_dim=192),
    "split_keys": PAGED.but(queries=(70,), keys=(4500,), heads=1),
}
RECIPES = {
    "int8_fp8_by_layer": (PAGED.but(page_size=16), by("int8", "layer"), by("fp8_e4m3", "layer")),
    "fp8_int8_by_token": (PAGED.but(left=150, softcap=3.0, dtype=torch.float16), by("fp8_e4m3"), by("int8")),
    "by_head_unpaged": (DENSE.but(head_dim=256), by("fp8_e4m3", "head"), by("int8", "head")),
    "padded_narrow": (PAGED.but(cache="padded", head_dim=80, alibi=True), by("int8"), by("fp8_e4m3")),
    "values_alone": (CASES["split_keys"].but(head_dim=64), as_is, by("fp8_e4m3", "layer")),
}


@pytest.fixture(autouse=True)
def several_tiles_for_each_block():
    with ops.sparing_sms(128 if DEVICE.type == "cuda" else 0):
        yield


@pytest.fixture(autouse=True, params=["gathered", "copied"])
def way(request, monkeypatch):
    """Only a long prefill would be copied."""
    monkeypatch.setattr(key_copies, "pays", lambda *_: request.param == "copied")


@pytest.mark.parametrize("name", CASES)
def test_pages(name):
    check(CASES[name], "cuda_tiled")


@pytest.mark.parametrize("name", RECIPES)
def test_codes(name):
    check_recipe(*RECIPES[name], "cuda_tiled")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "code_dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("int8", torch.int8)])
def test_every_code_is_exact(format, code_dtype, dtype):
    """A query on a single key returns its value, and as its LSE their product."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(1, 1, 4, 64)
    codes = codes.masked_fill((codes & 0x7F == 0x7F) & (format == "fp8_e4m3"), 0).view(code_dtype)
    kv = QuantizedKV(codes, format, torch.ones((), device=DEVICE))
    query = torch.eye(64, dtype=dtype, device=DEVICE).view(1, 64, 1, 64).repeat(1, 1, 4, 1)
    out, lse = attn.memory_efficient_attention(query, kv, kv, scale=1.0, return_lse=True, op="cuda_tiled")
    torch.testing.assert_close(lse.view(4, 64), codes.float().view(4, 64), atol=1e-5, rtol=1e-6)
    assert torch.equal(out[0, 0].float(), codes.float().view(4, 64))


@pytest.mark.parametrize("bad", [-1, 600])
def test_a_missing_page_spoils_only_its_own_sequence(bad):
    torch.manual_seed(0)
    query, cache = torch.randn(2, 70, 1, 64, device=DEVICE).half(), torch.randn(600, 1, 1, 64, device=DEVICE).half()
    table = torch.randperm(600, device=DEVICE).int().view(2, 300)
    mask = attn.bias.SequenceMask(key_lengths=table.new_tensor([300, 280]), block_tables=table, page_size=1)
    expected = attn.memory_efficient_attention(query, cache, cache, mask, op="cuda_tiled")
    mask.block_tables[1, 5] = bad
    with as_on_a_gpu():
        out = attn.memory_efficient_attention(query, cache, cache, mask, op="cuda_tiled")
    assert torch.equal(out[0], expected[0])
    assert out[1].isnan().all()
