"""Score functions, and the gradients of what they capture, on every backend that takes them."""

import random

import pytest
import torch

from tests.harness import BACKENDS, GPU, Case, check, make_inputs, on_backends, route, run
from tests.harness.backends import interpreted
from tests.harness.catalogue import EVERY_FEATURE

# A GPU compiles each formula anew, so one formula tries many operations, and cases share formulas.
BASE = Case(queries=400, keys=536, batch=2, heads=4) if GPU else Case(queries=21, keys=40, heads=1)
SEVERAL = BASE.but(kv_heads=2) if GPU else Case(queries=9, keys=24, batch=2, heads=2, kv_heads=1)
PACKED = BASE.but(queries=(300, 0, 1, 220), keys=(420, 9, 130, 220)) if GPU else BASE.but(queries=(19, 3), keys=(33, 7))
DECODE = SEVERAL.but(queries=1, keys=3000 if GPU else 270, gradients=())

DECAY = "s * torch.exp(-0.01 * (h + 1) * (i - j).abs()) + 0.5 * b * (j % 2)"
TABLE = "s + table[h, (i - j).clamp(-16, 16) + 16]"
EVERY_TENSOR = "s * gain[h] / temperature + by_query[i] * by_key[b, j] + pairs[i, j] + table[0, bucket[(i - j).abs()]]"
FUNCTIONS = (
    "torch.tanh(s) + torch.sin(s) * torch.cos(j / 9) + torch.erf(s) + torch.log(1 + s * s) + torch.sqrt(2 + s**2)"
)
ACTIVATIONS = "F.gelu(s) - F.silu(-s) + torch.sigmoid(s) + F.softplus(s) + torch.maximum(s, 0.5 * s).clamp(max=2.5)"
INTEGERS = "s + ((i - j) // 7 % 3 + ((j << 1 ^ i) >> 2 & 1) - torch.minimum(i, j) % 2 + torch.floor((i - j) / 3) % 2)"
CHOICES = "torch.where(chosen[h, i // 48, j // 48] & ~(document[i] != document[j]) | (j <= prefix[b]), s, -s)"

NAMED = {
    "decay": SEVERAL.but(score_mod=DECAY),
    "table": SEVERAL.but(score_mod=TABLE),
    "every_tensor": BASE.but(batch=2, score_mod=EVERY_TENSOR),
    "functions": BASE.but(score_mod=FUNCTIONS, dtype=torch.float16),
    "integers": BASE.but(score_mod=INTEGERS),
    "wide_integers": BASE.but(score_mod="s + (j * 5000000011 + i * -7000000001) % 3 + (-70000 * i + j) % 2"),
    "negative_derivative": BASE.but(score_mod=CHOICES, p=0.3),
    "hides_keys": BASE.but(score_mod="torch.where((j % 3 == 0) | (i == 5), -torch.inf, s * gain[h])"),
    "huge_fill": BASE.but(score_mod="torch.where((j % 3 == 0) | (i == 5), -3e38, s)"),
    "nan_where_hidden": BASE.but(score_mod="s * torch.rsqrt(gain[h] ** 2 * (i - j + 1))", right=0, top_left=True),
    "nan_past_the_end": BASE.but(
        score_mod=f"s * torch.sqrt(({BASE.queries} - i) / 99) * torch.sqrt(({BASE.keys} - j) / 99)"
    ),
    "out_of_range": BASE.but(score_mod="s + table[h - 1, 3 * (i - j)] + by_key[b + 9, j * 1000003]"),
    "packed": PACKED.but(score_mod=EVERY_TENSOR, right=0),
    "rule": BASE.but(score_mod=TABLE, rule="(i >= j) & (document[i] == document[j])"),
}
DECODING = {
    "decode": DECODE.but(score_mod=DECAY),
    "decode_paged": DECODE.but(queries=(1, 3), keys=(DECODE.keys, 70), cache="paged", right=0, score_mod=EVERY_TENSOR),
}
# Only the reference and a GPU have time for these.
_LONG = (BASE if GPU else Case(queries=270, keys=104, heads=1, head_dim=16)).but(score_mod=TABLE)
LARGE = {
    "window": BASE.but(score_mod=TABLE, left=BASE.queries // 2, right=0),
    "paged": PACKED.but(score_mod=TABLE, cache="paged_gappy", right=0),
    "groups": SEVERAL.but(heads=4, kv_heads=2, score_mod=DECAY, layout="BMGHK"),
    "only_the_table_learns": BASE.but(score_mod=TABLE, gradients=("table",)),
    "the_table_is_fixed": BASE.but(score_mod=TABLE, gradients=("query", "key", "value")),
    "everything": PACKED.but(score_mod=EVERY_TENSOR, blocks="bqk", bias="hqk", keep="qk", p=0.2, **EVERY_FEATURE),
    "activations": BASE.but(score_mod=ACTIVATIONS, dtype=torch.float16),
    "no_score": BASE.but(score_mod="(i - j) * 0.125"),
    "derivative_past_float16": BASE.but(score_mod="s * -131072.0", scale=2.0**-20, dtype=torch.bfloat16),
    "bias_softcap_alibi": _LONG.but(score_mod=DECAY, bias="hqk", softcap=3.0, alibi=True),
    "float32": _LONG.but(score_mod=f"{FUNCTIONS} + {TABLE}", dtype=torch.float32),
    "float64": _LONG.but(score_mod=f"{ACTIVATIONS} + {EVERY_TENSOR}", dtype=torch.float64),
    **{f"head_dim_{dim}": _LONG.but(head_dim=dim, right=0) for dim in (128, 256, 512) if GPU},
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


@pytest.mark.parametrize("backend", BACKENDS)
def test_deterministic_mode_is_honoured_or_refused(backend):
    case = BASE.but(score_mod=TABLE)
    torch.use_deterministic_algorithms(True)
    try:
        taken = route(case, backend)
        if taken is None:
            pytest.skip(f"{backend} takes no score function")
        inputs = make_inputs(case)
        torch.testing.assert_close(run(case, backend, inputs), check(case, backend, inputs), atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)


LEAVES = (
    "s",
    "s",
    "s",
    "gain[h]",
    "temperature",
    "by_query[i]",
    "by_key[b, j]",
    "table[h, (j - i) % 33]",
    "pairs[i, j]",
)
UNARY = (
    *("torch.tanh({})", "torch.sigmoid({})", "torch.sin({})", "F.silu({})", "(-{})", "({} * 0.7)", "({} / 3)"),
    *("torch.exp(-{} ** 2)", "torch.log1p({} ** 2)", "torch.rsqrt(1 + {} ** 2)", "({} + (i - j).abs() % 5 * 0.25)"),
)
BINARY = ("({} + {})", "({} - {})", "({} * torch.tanh({}))", "({} / (2 + torch.cos({})))", "torch.where(i > j, {}, {})")


def generated_formula(choose, depth):
    if depth == 0:
        return choose.choice(LEAVES)
    form = choose.choice(choose.choice([UNARY, BINARY]))
    return form.format(*(generated_formula(choose, depth - 1) for _ in range(2)))


@pytest.mark.parametrize(
    ("backend", "seed"),
    [(name, seed) for name in BACKENDS for seed in range(12 if name == "reference" else 2 if interpreted(name) else 4)],
)
def test_generated(backend, seed):
    choose = random.Random(seed)
    formula = f"{generated_formula(choose, 3)} + s * {generated_formula(choose, 1)}"
    case = BASE.but(score_mod=formula, right=choose.choice([None, 0]), p=0.3 * (seed % 2), seed=seed)
    if backend == "split_k":
        case = case.but(queries=3, p=0.0, gradients=())
    if not route(case, backend):
        pytest.skip(f"{backend} does not take {case}")
    check(case, backend)
