"""What is traced gives the values and the derivatives that torch gives for the function itself."""

import math
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F

from attn.scores import evaluate
from attn.scores.expression import parse
from attn.scores.tracing import trace
from attn.scores.vectorize import call_on_scalars

QUERY = torch.zeros(1, 1, 1, dtype=torch.float64)
GENERATOR = torch.Generator().manual_seed(0)
TABLE = torch.randn(3, 9, dtype=torch.float64, generator=GENERATOR).requires_grad_()
ZEROS = torch.zeros(3, dtype=torch.float64, requires_grad=True)
GAIN = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
SPANS = torch.randint(0, 9, (9, 2), generator=GENERATOR)
FLAGS = SPANS[:, 0] > 4
LEARNED = TABLE, ZEROS, GAIN

UNARY = [
    *(torch.exp, torch.exp2, torch.tanh, torch.sin, torch.cos, torch.tan, torch.sinh, torch.cosh, torch.erf),
    *(torch.erfc, torch.expm1, torch.abs, torch.neg, torch.square, torch.sign, torch.floor, torch.ceil, torch.trunc),
    *(torch.round, torch.frac, torch.sigmoid, torch.relu, F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardsigmoid),
    *(F.hardswish, F.elu, F.selu, F.gelu, F.silu, F.mish, F.softplus, F.softsign, F.logsigmoid, torch.special.expit),
]
OF_POSITIVE = [torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal]


def t5(s, b, h, i, j):
    distance = (i - j).abs()
    far = 2 + (torch.log(distance.double() / 2) / math.log(8 / 2) * 2).long()
    return s + TABLE[h, torch.where(distance < 2, distance, torch.min(far, torch.full_like(far, 3))) + 4 * (j > i)]


def unpacks(s, b, h, i, j):
    first, last = SPANS[j]
    s += (i >= first) & (i < last)
    return s.to(s.dtype).clone().mul_(2)


def writes(s, b, h, i, j):
    def advance(position):
        position += 3

    advance(i)
    return s + torch.as_tensor(i, dtype=torch.float64) * torch.as_tensor(j)


FUNCTIONS = {
    **{each.__name__: lambda s, b, h, i, j, f=each: f(s + ZEROS[h]) for each in UNARY},
    **{each.__name__: lambda s, b, h, i, j, f=each: f(s * s + GAIN) for each in OF_POSITIVE},
    "t5": t5,
    "unpacks": unpacks,
    "writes": writes,
    "identity": lambda s, b, h, i, j: s,
    "no score": lambda s, b, h, i, j: TABLE[h][j] * b,
    "a captured scalar alone": lambda s, b, h, i, j: GAIN,
    "reflected": lambda s, b, h, i, j: 1 - GAIN / (2 + s * s) + (GAIN - s) + numpy.float64(0.5) * s + 2 ** (s / 8),
    "alibi": lambda s, b, h, i, j: s - torch.exp2(-(h + 1.0) * 2) * (i - j),
    "floor division": lambda s, b, h, i, j: s + (i - j) // 3 + (i - j) // -2 + (j - 4) // (2 * i - 7) + i // 2,
    "remainders": lambda s, b, h, i, j: s + (i - j) % 3 + 10 * ((i - j) % -4) + torch.fmod(i - j, 3) + s % 0.75,
    "truncation": lambda s, b, h, i, j: (
        s + torch.div(i - j, 2, rounding_mode="trunc") + (s * 3).long() + s.detach() // 0.5
    ),
    "bits": lambda s, b, h, i, j: s + ((i ^ j) & 5) + (~i | (j << 2)) + ((i - j) >> 1) + 2**h + (i << 40) % 7,
    "past 32 bits": lambda s, b, h, i, j: s + (i * 100_000 * (j + 100_000) + 2**40) % 11 + ((i + 70_000) ** 2) % 5,
    "logic": lambda s, b, h, i, j: torch.where(~(i == j) & (FLAGS[j] | (i != 2)) ^ FLAGS[i], s, -s) + (i >= j) * 0.5,
    "methods": lambda s, b, h, i, j: s.where(i > j, GAIN).masked_fill(j.eq(3), 2).add(s, alpha=2) + s.new_ones(()),
    "clamps": lambda s, b, h, i, j: s.clamp(-1, 1) + ZEROS[h].clamp(min=0) + s.clamp(max=GAIN) + (i - j).clamp(0, 3),
    "ties": lambda s, b, h, i, j: torch.maximum(ZEROS[h], 0 * s) + torch.min(s, TABLE[h, i]),
    "powers": lambda s, b, h, i, j: s**2 + s**3 + s**5 + (1 + s * s) ** -0.5 + (1 + s * s) ** 0.3 + s**0,
    "a learned power": lambda s, b, h, i, j: s - (i - j).abs().double() ** GAIN,
    "options": lambda s, b, h, i, j: F.gelu(s, approximate="tanh") + F.softplus(s, beta=2) + F.leaky_relu(s, 0.2),
    "far out": lambda s, b, h, i, j: torch.sigmoid(s * 1000) + F.softplus(s * 1000),
    "detach": lambda s, b, h, i, j: s * s.detach() + TABLE[h, j].detach(),
    "slices": lambda s, b, h, i, j: s + TABLE[:, j][h] + TABLE[..., i][1] + TABLE[h, SPANS[i, -1]] + (TABLE * 2)[h, 0],
    "embedding": lambda s, b, h, i, j: s + F.embedding(h, TABLE)[j],
    "out of range": lambda s, b, h, i, j: s + TABLE[h, 3 * (i - j)] + TABLE[h - 2, j],
    "exact logarithms": lambda s, b, h, i, j: s + torch.log2((i + 1).double()).floor() + (2.0 ** j.double()).long(),
}
BEYOND = {
    "dot": lambda s, b, h, i, j: s + torch.dot(TABLE[:, i], TABLE[:, j]) * GAIN,
    "sub": lambda s, b, h, i, j: s * (SPANS[i] - SPANS[j]).abs().max(0).values,
    "atan": lambda s, b, h, i, j: torch.atan(s + TABLE[h, i - j]),
}


def assert_as_torch(function):
    indices = [each.flatten() for each in torch.meshgrid(*map(torch.arange, (2, 3, 9, 9)), indexing="ij")]
    scores = torch.randn(len(indices[0]), dtype=torch.float64, generator=torch.Generator().manual_seed(1)) * 2
    scores[:9] = torch.tensor([0, 1, -1, 0.5, 1.5, 2.5, 3, -3, 6])  # kinks
    upstream = scores.roll(11).cos()

    leaf = scores.clone().requires_grad_()
    expected = (
        torch.vmap(lambda *scalars: call_on_scalars(function, [x.clone() for x in scalars]))(leaf, *indices) + 0 * leaf
    )
    wanted = torch.autograd.grad(expected, (leaf, *LEARNED), upstream, materialize_grads=True)

    traced = trace(function, QUERY)
    assert parse(traced.expression.text) == traced.expression
    sums = [torch.zeros_like(each) if each.requires_grad else None for each in traced.tensors]
    with torch.no_grad():
        torch.testing.assert_close(evaluate.modified(traced, scores, indices), expected)
        dscores = evaluate.backpropagated(traced, scores, indices, upstream, torch.tensor(True), sums)
    total = sum((each * own).sum() for each, own in zip(traced.tensors, sums, strict=True) if own is not None)
    found = torch.autograd.grad(total + 0 * GAIN, LEARNED, materialize_grads=True)
    torch.testing.assert_close((dscores, *found), wanted)
    return traced.expression


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_lowered_with_its_derivatives(name):
    assert assert_as_torch(FUNCTIONS[name]).beyond_kernels is None


@pytest.mark.parametrize("name", BEYOND)
def test_a_function_beyond_the_kernels_warns_once_and_is_right(name):
    with pytest.warns(UserWarning, match=rf"uses `{name}`.*reference.*test_expressions.py, line \d+") as caught:
        assert assert_as_torch(BEYOND[name]).beyond_kernels
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trace(BEYOND[name], QUERY)


def test_new_numbers_and_tensors_make_the_same_expression():
    def closure(table, width, slope):
        return lambda s, b, h, i, j: s * slope + table[h, (i - j).clamp(0, width)] + i // width

    first, second = trace(closure(TABLE, 8, 0.5), QUERY), trace(closure(torch.ones(5, 40), 1, 8.0), QUERY)
    assert first.expression == second.expression
    assert (first.numbers, second.numbers) == ((0.5, 0, 8, 8), (8.0, 0, 1, 1))


def test_usual_index_arithmetic_stays_in_32_bits():
    expression = trace(lambda s, b, h, i, j: s + TABLE[h, (i - j + 4).clamp(0, 8)] + (i % 7 - j // 3), QUERY).expression
    assert "int64" not in {node.type for node in expression.nodes}


def test_only_what_decides_an_index_must_be_exact():
    nodes = trace(lambda s, b, h, i, j: torch.tanh(s / 30) + TABLE[h, torch.log(i / 3).long()], QUERY).expression.nodes
    assert {(node.op, node.literal) for node in nodes if node.op in ("tanh", "log")} == {("tanh", 0), ("log", 1)}
    dividends = {nodes[node.operands[0]].op: node.literal for node in nodes if node.op == "div"}
    assert dividends == {"constant": 0, "cast": 1}


def test_a_product_that_decides_a_comparison_is_marked():
    nodes = trace(lambda s, b, h, i, j: torch.where(i * 0.7 - j >= 0, s * 2.0, 0.0), QUERY).expression.nodes
    assert {nodes[node.operands[0]].op: node.literal for node in nodes if node.op == "mul"} == {"cast": 1, "score": 0}


def repeated(step, times):
    def function(s, b, h, i, j):
        for _ in range(times):
            s = step(s)
        return s

    return function


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "branches on a value with `if`"),
        (lambda s, b, h, i, j: s + max(i, j), "branches on a value"),
        (lambda s, b, h, i, j: s + [1.0, 2.0][h], "a list's index"),
        (lambda s, b, h, i, j: math.exp(s), "as `math` does"),
        (lambda s, b, h, i, j: s + i.item(), r"`item\(\)`"),
        (lambda s, b, h, i, j: s + torch.tensor([i, j]).sum(), "`tensor` a list of values"),
        (lambda s, b, h, i, j: s + torch.rand(()), "random numbers with `rand`"),
        (lambda s, b, h, i, j: s + torch.randn_like(s), "random numbers with `randn_like`"),
        (lambda s, b, h, i, j: F.dropout(s, 0.1), "random numbers with `dropout`"),
        (lambda s, b, h, i, j: s.clone().normal_(), "random numbers with `normal_`"),
        (lambda s, b, h, i, j: i > j, r"one float, but `gt` gives torch.bool \[\]"),
        (lambda s, b, h, i, j: s + TABLE[h], r"one float, but `add` gives torch.float64 \[9\]"),
        (lambda s, b, h, i, j: None, "one float, not NoneType"),
        (lambda s, b, h, i, j: (s, s), "one float, not tuple"),
        (lambda s, b, h, i, j: s + TABLE[h, s], "fails in `getitem`"),
        (lambda s, b, h, i, j: s + TABLE[b, h, i], "fails in `getitem`"),
        (lambda s, b, h, i, j: s & i, "fails in `and`"),
        (lambda s, b, h, i, j: s + i // 0, "divides by zero in `floordiv`"),
        (lambda s, b, h, i, j: torch.zeros(()).add_(s), "in place with `add_`"),
        (repeated(torch.sin, 10**9), "more than 256 operations"),
        (repeated(F.mish, 100), "more than 1024 primitive operations"),
        (repeated(lambda s: s + 1, 65), "65 numbers, but may use at most 64"),
        (repeated(lambda s: s + torch.ones(()), 17), "17 tensors, but may use at most 16"),
    ],
)
def test_an_unusable_function_is_refused_with_its_operation_and_line(function, message):
    with pytest.raises(ValueError, match=rf"(?s)score_mod .*{message}.*test_expressions.py, line \d+\)"):
        trace(function, QUERY)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[[], 0, 0, [], null]",
        '[[["score); evil(", "float", [], 0]], 0, 0, [], null]',
        '[[["constant", "float", [], "evil()"]], 0, 0, [], null]',
        '[[["score", "float", [], 0], ["neg", "float", [1], 0]], 1, 1, [], null]',
        '[[["i", "int32", [], 0], ["exp", "float", [0], 0]], 1, 1, [], null]',
        '[[["number", "float", [], 3]], 0, 0, [], null]',
    ],
)
def test_a_text_that_is_no_expression_is_refused(text):
    with pytest.raises(ValueError, match="not one that attn has traced"):
        parse(text)
