"""FunctionMask and BlockSparseMask on every backend that takes them."""

import math
import random

import pytest
import torch

import attn
from tests.harness import BACKENDS, GPU, Case, arguments, assert_accurate, check, make_inputs, on_backends, route, run
from tests.harness.backends import interpreted
from tests.harness.catalogue import EVERY_FEATURE

# On a GPU, several tiles of any kernel each way. The interpreter pays for each tile and each head.
BASE = Case(queries=700, keys=840, batch=2, heads=4) if GPU else Case(queries=70, keys=104, heads=1, head_dim=16)
SEVERAL = BASE.but(kv_heads=2) if GPU else Case(queries=20, keys=72, batch=2, heads=2, kv_heads=1)
PACKED = (
    BASE.but(queries=(300, 0, 1, 520), keys=(420, 9, 130, 520)) if GPU else BASE.but(queries=(66, 3), keys=(40, 70))
)
DECODE = SEVERAL.but(queries=1, keys=3000 if GPU else 270, gradients=())

DOCUMENTS = "(i >= j) & (document[i] == document[j])"
PREFIX = "(i >= j) | (j < prefix[b])"
BY_HEAD = "chosen[h, i // 48, j // 48] ^ (b == 1)"
STRIPES = "(i + 2 * j) % 7 < 3"  # every block is partial, and none is symmetric

NAMED = {
    "documents": BASE.but(rule=DOCUMENTS),
    "stripes": BASE.but(rule=STRIPES),
    "by_batch_and_head": SEVERAL.but(rule=BY_HEAD),
    "rows_that_see_nothing": BASE.but(rule=f"(i % 5 != 0) & (i >= {400 if GPU else 64})"),
    "one_query_one_key": BASE.but(queries=1, keys=1, rule=STRIPES),
    "window_and_bias": BASE.but(rule=PREFIX, bias="qk", left=BASE.queries // 2, right=9),
    "overlapping_keys": PACKED.but(rule=DOCUMENTS, cache="overlapping"),
    "blocks_24_by_100": BASE.but(blocks="qk", block_size=(24, 100)),
}
DECODING = {
    "decode": DECODE.but(rule=BY_HEAD),
    "decode_a_draft": DECODE.but(queries=5, rule=STRIPES, right=0),
    "blocks_decode_paged": DECODE.but(queries=(1, 1), keys=(DECODE.keys, 70), blocks="bhk", cache="paged"),
    "uneven_queries": PACKED.but(rule=PREFIX, blocks="bqk", cache="padded", gradients=()),
}
# Only the reference and a GPU have time for these.
_LONG = BASE if GPU else Case(queries=270, keys=200, heads=1, head_dim=16)
LARGE = {
    "prefix": BASE.but(rule=PREFIX),
    "nothing": BASE.but(rule="i < 0"),
    "packed": PACKED.but(rule=PREFIX),
    "paged": PACKED.but(rule=STRIPES, cache="paged", right=0),
    "blocks_64": BASE.but(blocks="qk"),
    "blocks_16": BASE.but(blocks="qk", block_size=(16, 16)),
    "blocks_by_batch_and_head": SEVERAL.but(blocks="bhqk", block_size=(16, 16)),
    "blocks_of_keys_alone": BASE.but(blocks="bk"),
    "blocks_in_groups": SEVERAL.but(heads=4, kv_heads=2, blocks="hqk", layout="BMGHK"),
    "blocks_padded_on_the_left": BASE.but(blocks="bqk", keys=(BASE.keys, 37), batch=2, cache="gappy", right=0),
    "everything": PACKED.but(rule=PREFIX, blocks="bqk", right=30, bias="hqk", keep="qk", p=0.2, **EVERY_FEATURE),
    "neighbourhood": _LONG.but(rule="((i // 32 - j // 32).abs() <= 3) & ((i % 32 - j % 32).abs() <= 6)"),
    "whole_tiles": _LONG.but(queries=768, keys=768, rule="j >= 0"),
    "causal_by_rule": _LONG.but(queries=1100, keys=1100, rule="i >= j", head_dim=128),
    "blocks_128": _LONG.but(blocks="bhqk", block_size=(128, 128), head_dim=128),
    "blocks_128_causal": _LONG.but(blocks="bhqk", block_size=(128, 128), head_dim=128, right=0),
    "blocks_256": _LONG.but(queries=1030, keys=1290, blocks="hqk", block_size=(256, 256)),
    "blocks_packed": _LONG.but(queries=(300, 0, 1, 520), keys=(420, 9, 130, 520), blocks="bqk", right=0),
    "long_lists": _LONG.but(queries=200, keys=40000 if GPU else 3000, batch=1, blocks="qk"),
    "dropout": _LONG.but(rule=DOCUMENTS, p=0.3),
    "bias": _LONG.but(rule=DOCUMENTS, bias="hqk"),
    "softcap_alibi_sinks": _LONG.but(rule=DOCUMENTS, **EVERY_FEATURE),
    "float32": _LONG.but(rule=DOCUMENTS, dtype=torch.float32),
    "float64": _LONG.but(rule=DOCUMENTS, blocks="qk", dtype=torch.float64),
    **{f"head_dim_{dim}": _LONG.but(rule=DOCUMENTS, head_dim=dim) for dim in (128, 256, 512) if GPU},
}


@on_backends(NAMED, but="split_k")
def test_named(case, backend):
    check(case, backend)


@on_backends(DECODING)
def test_decoding(case, backend):
    check(case, backend)


@on_backends(LARGE, interpret=False, but="split_k")
def test_large(case, backend):
    check(case, backend)


@pytest.mark.parametrize("backend", [name for name in ("reference", "triton_tiled") if name in BACKENDS])
def test_general_backend_takes_them_all(backend):
    for case in NAMED.values():
        assert route(case, backend) == (case, backend, backend if case.gradients else None)


TILE = 128 if GPU else 64  # no kernel takes more keys at once
_HOLE = Case(queries=300 if GPU else 3, keys=5 * TILE + 20, head_dim=64 if GPU else 16, heads=2 if GPU else 1)
HOLES = {
    "rule": _HOLE.but(rule=f"(j < {TILE}) | (j >= {5 * TILE})"),
    "blocks": _HOLE.but(blocks="k"),
    **({"bias": _HOLE.but(blocks="k", bias="qk")} if GPU else {}),
    "blocks_decode": _HOLE.but(queries=1, blocks="k", gradients=()),
}


@on_backends(HOLES)
def test_hidden_blocks_are_never_read(case, backend):
    inputs = make_inputs(case)
    if inputs.blocks is not None:
        inputs.blocks.fill_(True)[..., TILE // 64 : 5 * TILE // 64] = False
    expected = check(case, backend, inputs)
    for cache in (inputs.key, inputs.value):
        cache[:, 2 * TILE : 4 * TILE] = math.nan
    torch.testing.assert_close(run(case, backend, inputs), expected)


@on_backends(BASE.but(queries=BASE.queries if GPU else 3, blocks="qk", gradients=()))
def test_blocks_are_read_at_each_call(case, backend):
    inputs = make_inputs(case)
    keywords = arguments(case, inputs)[1]
    attn.memory_efficient_attention(**keywords, op=backend)
    inputs.blocks.logical_not_()
    out = attn.memory_efficient_attention(**keywords, op=backend)
    torch.testing.assert_close(out, check(case, backend, inputs)["out"])


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in ("reference", "rocm_qr")])
@pytest.mark.gpu
def test_a_sequence_longer_than_its_blocks_is_nan(backend):
    query, key = (torch.randn(2, rows, 2, 64, dtype=torch.float16, device="cuda") for rows in (3, 300))
    lengths = attn.bias.SequenceMask(key_lengths=torch.tensor([100, 300], dtype=torch.int32, device="cuda"))
    blocks = attn.bias.BlockSparseMask(torch.ones(1, 2, dtype=torch.bool, device="cuda"), 64)
    out = attn.memory_efficient_attention(query, key, key, lengths & blocks, op=backend)
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.gpu
def test_decodes_beside_prefills():
    case = BASE.but(queries=(1, 300, 2), keys=(900, 420, 70), cache="padded", gradients=())
    for each in (case.but(rule=PREFIX), case.but(score_mod="s * gain[h] + by_key[b, j] - 0.01 * i")):
        inputs = make_inputs(each)
        assert_accurate({"out": attn.memory_efficient_attention(**arguments(each, inputs)[1])}, each, inputs)


def generated_rule(choose, longest, depth=2):
    if depth:
        left, right = (generated_rule(choose, longest, choose.randrange(depth)) for _ in range(2))
        return f"{choose.choice(['', '', '~'])}(({left}) {choose.choice('&||^')} ({right}))"
    n, step = choose.randrange(1, longest), choose.choice([3, 16, 50, 64, 128])
    return choose.choice(
        [
            *(DOCUMENTS, PREFIX, BY_HEAD, f"i - j < {n}", f"(i - j).abs() <= {n // 4}", f"j >= {n}", f"i < {n}"),
            *(f"i // {step} == j // {step}", f"(i // {step} + j // {step} + h) % 3 == 0", f"i + j + 40 * b > {n}"),
        ]
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_generated(backend):
    """Nothing that is drawn here selects a new kernel."""
    longest = 100 if interpreted(backend) else 900 if GPU else 400
    for seed in range(1 if interpreted(backend) else 24 if GPU else 12):
        choose = random.Random(seed)
        case = BASE.but(
            queries=choose.randint(1, 8 if backend == "split_k" else longest),
            keys=choose.randint(1, longest),
            rule=generated_rule(choose, longest),
            left=choose.choice([None, None, choose.randrange(longest)]),
            right=choose.choice([None, 0]),
            p=0.3 * (seed % 4 == 1 and backend != "split_k"),
            seed=seed,
        )
        if route(case, backend):
            check(case, backend)
