"""The rules of dispatch, on stand-in backends, and its table for real machines, through `explain`."""

import math
import warnings

import pytest
import torch

import attn
from attn import dispatch, ops
from attn.backends.base import Implementation, Refusal
from attn.backends.reference import REFERENCE
from attn.core.bound import most, run
from attn.core.bound_tensor import VECTOR_BYTES, row_alignment


class StandIn:
    """Has the given objections, keeps what it is shown, and leaves the work to the reference."""

    def __init__(self, name, machine=(), forward=(), backward=(), reservations=()):
        self.specs, self.problems = [], []
        self.entry = Implementation(
            backend=name,
            name=name,
            prepare=self.prepare,
            machine_refusals=lambda target: machine,
            refusals=lambda spec: forward if spec.direction == "forward" else backward,
            reservations=lambda spec: reservations,
        )

    def prepare(self, spec):
        self.specs.append(spec)
        run(self.problems.append, (spec.problem, spec.outputs))
        REFERENCE.prepare(spec)


@pytest.fixture
def install(monkeypatch):
    def install(*backends):
        monkeypatch.setattr(dispatch, "PRIORITY", [getattr(each, "entry", each) for each in backends])
        monkeypatch.setattr(dispatch, "_warned", set())
        return backends[0]

    return install


def trained_on(head_dim=8, **options):
    query = torch.ones(1, 3, 2, head_dim, requires_grad=True)
    with dispatch.recording() as launches:
        attn.memory_efficient_attention(query, query, query, **options).sum().backward()
    return [name for _, name in launches]


NO = [Refusal("no kernel")]


def test_each_pass_takes_the_first_backend_with_nothing_against_it(install):
    install(StandIn("off", machine=NO), StandIn("shy", reservations=NO), StandIn("fast", backward=NO), REFERENCE)
    assert trained_on() == ["fast", "reference"]
    explanation = attn.explain(*[torch.ones(1, 3, 2, 8)] * 3)
    assert str(explanation).splitlines() == [
        "forward on cpu: fast",
        "  not off: no kernel",
        "  not shy: no kernel",
        "  not reference: fast comes first",
        "backward on cpu: reference",
        "  not off: no kernel",
        "  not shy: no kernel",
        "  not fast: no kernel",
    ]


def test_op_overrules_reservations_but_not_refusals(install):
    fast = install(StandIn("fast", backward=NO), StandIn("shy", reservations=NO), REFERENCE)
    with pytest.raises(ValueError, match="op='fast' cannot run this backward pass: no kernel"):
        trained_on(op="fast")
    assert fast.problems == []
    assert trained_on(op="shy") == ["shy", "shy"]
    assert trained_on(op=(None, "shy")) == ["fast", "shy"]
    assert trained_on(op=("reference", None)) == ["reference", "reference"]
    explanation = attn.explain(*[torch.ones(1, 3, 2, 8)] * 3, op="fast")
    assert (explanation.forward, explanation.backward) == ("fast", None)
    assert explanation.backward_reasons["fast"] == ("no kernel",)


def test_every_refusal_is_listed_when_nothing_fits(install):
    install(StandIn("first", machine=[Refusal("too old")]), StandIn("second", forward=NO))
    with pytest.raises(NotImplementedError, match="first: too old\n  second: no kernel"):
        trained_on()


def test_a_mendable_refusal_warns_once_and_only_if_mending_would_help(install):
    missing = [Refusal("a package is missing", "install it")]
    install(StandIn("unfit", machine=missing, forward=NO, backward=NO), StandIn("fast", machine=missing), REFERENCE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attn.explain(*[torch.ones(1, 3, 2, 8)] * 3)
        assert caught == []
        assert trained_on(8) == trained_on(16) == ["reference", "reference"]
    assert [str(warning.message) for warning in caught] == [
        "attn is using reference, not the faster fast: a package is missing (install it)"
    ]


def test_choices_are_cached_by_lengths_rounded_up(install):
    spy = install(StandIn("spy"))
    for length in range(1, 20):
        attn.memory_efficient_attention(*[torch.ones(1, 20, 1, 4)[:, :length]] * 3)
    assert [most(spec.problem.query.shape[1]) for spec in spy.specs] == [*range(1, 17), 32]


def facts_of(spec):
    problem, mask = spec.problem, spec.problem.mask
    facts = {
        "aligned": all(row_alignment(each) == VECTOR_BYTES for each in (*problem[:3], spec.outputs.out)),
        "heads_per_kv_head": problem.sharing,
        "queries": problem.longest_queries,
        "out_dtype": spec.outputs.out.dtype,
        "bias_dtype": mask.bias and mask.bias.dtype,
        "needs_gradient": spec.needs_gradient,
    }
    facts |= {
        name: getattr(mask, name) for name in ("banded", "packed", "ragged_keys", "cached", "page_size", "keys_overlap")
    }
    terms = {
        "keep": mask.keep,
        "alibi": mask.slopes,
        "softcap": problem.softcap,
        "sinks": problem.sinks,
        "dropout": problem.dropout,
    }
    facts |= {name: term is not None for name, term in terms.items()}
    return {name: value for name, value in facts.items() if value or name == "aligned"}


PLAIN_FACTS = {"aligned": True, "heads_per_kv_head": 3, "queries": 5, "out_dtype": torch.float32}
TABLES = torch.zeros(2, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        ({}, {}),
        ({"query": torch.ones(1, 5, 6, 9)[..., 1:]}, {"aligned": False}),
        ({"query": torch.ones(241)[1:].view(1, 5, 6, 8)}, {"aligned": False}),
        ({"query": torch.ones(1, 5, 6, 32)[..., ::4]}, {"aligned": False}),
        ({"query": torch.ones(1, 1, 6, 8).expand(1, 5, 6, 8)}, {"aligned": True}),
        ({"out": torch.ones(1, 5, 6, 5)[..., :4]}, {"aligned": False}),
        (
            {"key": torch.ones(1, 8, 1, 8).expand(1, 8, 6, 8), "value": torch.ones(1, 8, 1, 4).expand(1, 8, 6, 4)},
            {"heads_per_kv_head": 6},
        ),
        ({"output_dtype": torch.float64}, {"out_dtype": torch.float64}),
        ({"attn_bias": attn.bias.LowerTriangularMask()}, {"banded": True}),
        (
            {"attn_bias": attn.bias.BlockDiagonalMask.from_seqlens([2, 2, 1], [4, 2, 2], device="cpu")},
            {"packed": True, "ragged_keys": True, "queries": 2},
        ),
        (
            {"attn_bias": attn.bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([4, 1], [2, 2], TABLES, 4)},
            {"packed": True, "ragged_keys": True, "queries": 4, "page_size": 4, "keys_overlap": True, "cached": True},
        ),
        ({"attn_bias": torch.ones(8).half()}, {"bias_dtype": torch.float16}),
        ({"attn_bias": torch.ones(8).bool()}, {"keep": True}),
        ({"attn_bias": attn.bias.ALiBi(torch.ones(6))}, {"alibi": True}),
        ({"softcap": 1.0}, {"softcap": True}),
        ({"sinks": torch.ones(6)}, {"sinks": True}),
        ({"p": 0.5}, {"dropout": True}),
        ({"value": torch.ones(1, 8, 2, 4, requires_grad=True)}, {"needs_gradient": True}),
        (
            {"attn_bias": torch.ones(8, requires_grad=True)},
            {"bias_dtype": torch.float32, "needs_gradient": True},
        ),
    ],
)
def test_what_a_backend_is_told_and_asked_for(install, arguments, changes):
    spy = install(StandIn("spy"))
    tensors = {"query": torch.ones(1, 5, 6, 8), "key": torch.ones(1, 8, 2, 8), "value": torch.ones(1, 8, 2, 4)}
    attn.memory_efficient_attention(**tensors | arguments)
    assert list(map(facts_of, spy.specs)) == [PLAIN_FACTS | changes]
    [(problem, outputs)] = spy.problems
    assert problem.key.data_ptr() == (tensors | arguments)["key"].data_ptr()
    assert (outputs.lse is not None) == ("needs_gradient" in changes)
    assert (outputs.lse_residual is not None) == ({"needs_gradient", "bias_dtype"} <= changes.keys())


def test_settings_around_a_call_reach_the_backend(install):
    spy = install(StandIn("spy"))
    tensors = [torch.ones(1, 3, 2, 8)] * 3
    attn.memory_efficient_attention(*tensors)
    torch.use_deterministic_algorithms(True)
    try:
        with ops.sparing_sms(8):
            attn.memory_efficient_attention(*tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    attn.memory_efficient_attention(*tensors)
    assert [spec.deterministic for spec in spy.specs] == [False, True]
    assert [problem.spare_sms for problem, _ in spy.problems] == [0, 8, 0]


def explained(target, dtype=torch.bfloat16, head_dim=128, **options):
    tensor = torch.empty(2, 4096, 8, head_dim, dtype=dtype, device="meta", requires_grad=True)
    return attn.explain(tensor, tensor, tensor, attn.bias.LowerTriangularMask(), target=target, **options)


@pytest.mark.parametrize(
    ("target", "options", "backend"),
    [
        ("sm_80", {}, "cuda_tiled"),
        ("sm_100", {}, "triton_tiled"),
        ("sm_89", {"p": 0.1, "softcap": 30}, "cuda_tiled"),
        ("sm_120", {"head_dim": 512}, "triton_tiled"),
        ("sm_90", {"dtype": torch.float32}, "triton_tiled"),
        ("gfx942", {"dtype": torch.float32}, "triton_tiled"),
        ("sm_90", {"dtype": torch.float64}, "reference"),
        ("sm_90", {"head_dim": 520}, "reference"),
        ("sm_90", {"op": "reference"}, "reference"),
        ("sm_75", {}, "reference"),
        ("cpu", {}, "reference"),
        ("mps", {}, "reference"),
    ],
)
def test_table(target, options, backend):
    state = torch.get_rng_state()
    with dispatch.recording() as launches:
        explanation = explained(target, **options)
    assert (explanation.forward, explanation.backward) == (backend, backend)
    assert {backend, *explanation.forward_reasons} == set(dispatch.backend_names())
    assert launches == []
    assert torch.equal(torch.get_rng_state(), state)


def test_explain_checks_its_arguments_and_knows_empty_calls():
    with pytest.raises(ValueError, match="'h100'"):
        explained("h100")
    with pytest.raises(ValueError, match="scale"):
        explained("sm_90", scale=math.nan)
    assert attn.explain(*[torch.ones(0, 3, 2, 8)] * 3).forward is None
