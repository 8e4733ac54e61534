"""Masks as callers of SDPA pass them, and a small bias that a large batch shares."""

import math

import pytest
import torch

from tests.harness import GPU, Case, check, make_inputs, on_backends, run

# On a GPU these are large enough for hidden blocks to be looked for.
PADDED = Case(queries=1030, batch=4, heads=8) if GPU else Case(queries=20, keys=104, batch=3, heads=1)
SQUARE = Case(queries=1030, batch=4, heads=8) if GPU else Case(queries=70, keys=136, heads=1)
FILLS = {
    "bool": PADDED.but(keep="bk"),
    "-inf": PADDED.but(keys=1040 if GPU else 104, bias="bk", gradients=("query", "key", "value")),
    "finfo.min": PADDED.but(keys=1040 if GPU else 104, bias="bk", gradients=("query", "key", "value"), seed=1),
}
if GPU:
    FILLS |= {f"{name} at 128": case.but(head_dim=128, kv_heads=2) for name, case in FILLS.items()}
    FILLS["bool, causal"] = FILLS["bool"].but(right=0)
    FILLS["bool, aligned"] = FILLS["bool"].but(queries=1024)
    FILLS["bool, decode"] = FILLS["bool"].but(queries=1, keys=1030, gradients=())
    FILLS["float32 fill"] = FILLS["finfo.min"].but(bias_dtype=torch.float32)


@on_backends(FILLS)
def test_key_padding(case, backend):
    """The first element is padded on the right, the second on the left, the third wholly, and a fourth not at all."""
    inputs, j = make_inputs(case), torch.arange(case.columns)
    keep = torch.stack([j < 0.6 * len(j), j >= 0.7 * len(j), j < 0, j >= 0])[: case.batch, None, None]
    if inputs.keep is not None:
        inputs.keep.copy_(keep)
    else:
        fill = torch.finfo(inputs.bias.dtype).min if case.seed else -math.inf
        inputs.bias.zero_().masked_fill_(~keep.to(inputs.bias.device), fill)
    check(case, backend, inputs)


def causal_and_padded(i, j, b):
    return (i >= j) & (j < (0.6 + 0.1 * b) * j.numel())


def documents(i, j, b):
    size = i.numel() // 3 + 11 * b
    return (i // size == j // size) & (i % 50 != 7)


@pytest.mark.parametrize("pattern", [causal_and_padded, documents])
@on_backends({"by batch": SQUARE.but(keep="bqk"), **({"aligned": SQUARE.but(queries=1024, keep="bqk")} if GPU else {})})
def test_square_mask(case, backend, pattern):
    inputs = make_inputs(case)
    b, i, j = (torch.arange(size) for size in (case.batch, case.queries, case.columns))
    inputs.keep.copy_(pattern(i[:, None], j, b[:, None, None, None]))
    check(case, backend, inputs)


_SHARED = Case(bias="hqk", head_dim=32, heads=3 if GPU else 1)
SHARED = {
    "windows": _SHARED.but(queries=49 if GPU else 9, batch=301 if GPU else 17),
    "by_no_head": _SHARED.but(
        heads=3 if GPU else 2, queries=64 if GPU else 9, batch=70 if GPU else 2, bias="qk", right=0
    ),
    "lengths_of_their_own": _SHARED.but(
        queries=20, keys=(40, 7, 33, 0, 21) * (9 if GPU else 1), batch=45 if GPU else 5
    ),
}
if GPU:
    SHARED["pair_bias"] = _SHARED.but(queries=208, batch=37, keep="bk")
    SHARED["relative_positions"] = _SHARED.but(queries=528, batch=5, head_dim=64, right=0)
    SHARED["with_dropout"] = _SHARED.but(queries=272, batch=9, head_dim=128, heads=4, kv_heads=2, p=0.2)


@on_backends(SHARED, but="split_k")
def test_gradient_of_a_shared_bias(case, backend):
    check(case, backend)


@pytest.mark.gpu
@on_backends(SHARED["windows"], but="split_k")
def test_gradient_of_a_shared_bias_repeats_in_deterministic_mode(case, backend):
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(run(case, backend), run(case, backend), atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)
