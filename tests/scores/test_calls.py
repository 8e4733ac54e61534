"""`score_mod=` through the public functions, autograd, compilers and transforms."""

import math
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn
from attn import memory_efficient_attention as attend
from attn.core.prepared import CACHE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAUSAL = attn.bias.LowerTriangularMask()
OFFSET = 0


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE).requires_grad_()


def relative(table, gain=0.5):
    return lambda s, b, h, i, j: gain * s * (b + 1) + table[h, (i - j).clamp(0, 7)]


def textbook(qkv, score_mod):
    query, key, value = qkv.transpose(2, 3)
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    b, h, i, j = torch.meshgrid(*[torch.arange(size, device=DEVICE) for size in scores.shape], indexing="ij")
    return (score_mod(scores, b, h, i, j).masked_fill(j > i, -math.inf).softmax(-1) @ value).transpose(1, 2)


def layer(qkv, table, gain=0.5):
    return attend(*qkv.unbind(), CAUSAL, score_mod=relative(table, gain))


def assert_same(found, expected, *leaves):
    results = [(out, *(torch.autograd.grad(out.square().sum(), leaves) if leaves else ())) for out in (found, expected)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


@pytest.fixture
def qkv():
    torch.compiler.reset()
    return random(3, 2, 20, 2, 16)


@pytest.fixture
def table():
    return random(2, 8)


def test_captured_tensors_get_their_gradients(qkv, table):
    assert_same(layer(qkv, table), textbook(qkv, relative(table)), qkv, table)
    assert_same(layer(qkv.detach(), table.exp()), textbook(qkv, relative(table.exp())), table)
    assert_same(layer(qkv, table.detach()), textbook(qkv, relative(table.detach())), qkv)


def test_a_scalar_on_the_cpu_goes_with_any_device(qkv, table):
    gain = torch.tensor(0.5, requires_grad=True)
    assert_same(layer(qkv, table, gain), textbook(qkv, relative(table, gain)), gain)
    assert_same(layer(qkv, table, gain.detach()), layer(qkv, table))


def test_no_trace_is_stale_and_new_values_prepare_nothing(qkv, table, monkeypatch):
    state = types.SimpleNamespace(table=table.detach(), gain=0.5, negated=False)

    def score_mod(s, b, h, i, j):
        return relative(state.table, state.gain)(-s if state.negated else s, b, h, i + OFFSET, j)

    attend(*qkv, CAUSAL, score_mod=score_mod)
    prepared = len(CACHE)
    state.table, state.gain = table.detach().flip(0), 2.0
    monkeypatch.setitem(globals(), "OFFSET", 3)
    assert_same(attend(*qkv, CAUSAL, score_mod=score_mod), textbook(qkv, score_mod))
    assert len(CACHE) == prepared
    state.negated = True
    assert_same(attend(*qkv, CAUSAL, score_mod=score_mod), textbook(qkv, score_mod))


def test_a_change_before_the_backward_pass_is_caught(qkv, table):
    table = table.detach()
    out = layer(qkv, table)
    table.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_rows_under_a_huge_fill_have_the_right_gradient(qkv):
    def filled(s, b, h, i, j):
        return torch.where(i == 9, torch.finfo(torch.float32).min, s)

    assert_same(attend(*qkv, CAUSAL, score_mod=filled), textbook(qkv, filled), qkv)


def test_it_cannot_undo_either_of_two_bool_masks(qkv):
    rows = torch.arange(20, device=DEVICE)
    padding, pattern = (rows < torch.tensor([[9], [15]], device=DEVICE))[:, None, None], (rows[:, None] - rows) % 3 < 2
    options = {"score_mod": lambda s, b, h, i, j: s.clamp(-1, 1)}
    apart, joined = CAUSAL & padding & pattern, CAUSAL & (padding & pattern)
    expected = attend(*qkv, joined, **options)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*qkv, apart, **options)
    by_hand = torch.stack(attn.attention_backward(2 * out, out, lse, *qkv, apart, **options)[:3])
    wanted = torch.autograd.grad(expected.square().sum(), qkv)[0]
    found = attend(*qkv, apart, **options), out, by_hand
    torch.testing.assert_close(found, (expected, expected, wanted), atol=2e-4, rtol=2e-4)


def test_the_sibling_functions_take_it(qkv, table):
    options = {"attn_bias": CAUSAL, "score_mod": relative(table.detach())}
    expected = textbook(qkv, options["score_mod"])
    assert_same(attn.memory_efficient_attention_forward(*qkv, **options), expected.detach())
    assert_same(attn.memory_efficient_attention_partial(*qkv, **options)[0], expected)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*qkv, **options)
    gradients = attn.memory_efficient_attention_backward(2 * out, out, lse, *qkv, **options)
    assert_same(torch.stack(gradients), torch.autograd.grad(expected.square().sum(), qkv)[0])
    assert attn.explain(*qkv, **options, target="cpu").backward == "reference"
    with pytest.raises(NotImplementedError, match="no place for its gradient"):
        attn.attention_backward(out, out, lse, *qkv, CAUSAL, score_mod=relative(table))


def test_what_cannot_be_done_is_refused(qkv, table):
    plain, learned = qkv.detach(), relative(table)
    codes = attn.QuantizedKV.quantize(plain[1], "int8")
    for arguments, options, message in [
        (plain, {"score_mod": 3}, "must be a function"),
        (plain, {"score_mod": relative(table.to("meta"))}, "captures is on meta"),
        (plain, {"score_mod": relative(table[:, :0])}, "must not be empty"),
        (plain, {"score_mod": learned, "out": torch.empty_like(plain[0])}, "out cannot be used"),
        ((plain[0], codes, codes), {"score_mod": learned}, "QuantizedKV has no gradients"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(*arguments, **options)
    with pytest.raises(NotImplementedError, match="does not take a score_mod"):
        attend(*plain.repeat(1, 1, 1, 1, 4).bfloat16(), score_mod=relative(table.detach()), precision="fp8")


def test_with_no_scores_the_gradients_are_zero(qkv, table):
    out = attend(qkv[0], *qkv[1:, :, :0], score_mod=relative(table))
    assert not torch.autograd.grad(out.sum(), table)[0].any()


def test_a_function_beyond_the_kernels_runs_on_the_reference(qkv, table):
    def nearness(s, b, h, i, j):
        return s + (table[:, i % 8] * table[:, j % 8]).sum(0)

    with pytest.warns(UserWarning, match="uses `mul`") as caught:
        assert_same(attend(*qkv, CAUSAL, score_mod=nearness), textbook(qkv, nearness), qkv, table)
        assert attn.explain(*qkv, score_mod=nearness, target="sm_90").forward == "reference"
    assert sum("score_mod" in str(each.message) for each in caught) == 1


@pytest.mark.filterwarnings("ignore:score_mod uses `atan`")
def test_it_is_compiled_beyond_the_kernels(qkv, table):
    def bent(s, b, h, i, j):
        return torch.atan(s + table[h, j % 8])

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*qkv, CAUSAL, score_mod=bent), textbook(qkv, bent), qkv, table)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_function_made_inside_is_compiled(qkv, table, backend):
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_same(compiled(qkv, table), textbook(qkv, relative(table)), qkv, table)


def test_one_graph_serves_new_lengths_and_closures():
    def closure(table, gain, query):
        return lambda s, b, h, i, j: gain * s * (i + 1) / query.shape[1] + table[h, j % table.shape[1]]

    compiled = torch.compile(
        lambda x, f: attend(x, x, x, CAUSAL, score_mod=f), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    torch.compiler.reset()
    for rows, width, gain, stance in ((19, 9, 3, "default"), (33, 11, 5, "fail_on_recompile")):
        query, table = random(2, rows, 2, 16).detach(), random(2, width).detach()
        with torch.compiler.set_stance(stance):
            out = compiled(query, closure(table, gain, query))
        assert_same(out, attend(query, query, query, CAUSAL, score_mod=closure(table, gain, query)))


def test_a_graph_break_inside_it_falls_back_to_eager_code(qkv, table):
    def breaking(s, b, h, i, j):
        s = s * 2
        torch._dynamo.graph_break()
        return s + table[h, j % 8]

    compiled = torch.compile(lambda x: attend(*x.unbind(), CAUSAL, score_mod=breaking) + 1, backend="aot_eager")
    assert_same(compiled(qkv), textbook(qkv, breaking) + 1, qkv, table)


def test_randomness_is_refused_under_the_compiler_too(qkv):
    noisy = torch.compile(
        lambda x: attend(x, x, x, score_mod=lambda s, *_: s + torch.rand(())), backend="eager", fullgraph=True
    )
    with pytest.raises(Exception, match="draws random numbers with `rand`"):
        noisy(qkv[0].detach())
    before = torch.compile(lambda x: layer(x, torch.rand(2, 8, device=DEVICE)), backend="eager", fullgraph=True)
    assert before(qkv.detach()).shape == qkv.shape[1:]


def test_the_passes_by_hand_are_compiled(qkv, table):
    def both(qkv, table):
        out, lse = attn.memory_efficient_attention_forward_requires_grad(*qkv.unbind(), score_mod=relative(table))
        return attn.attention_backward(out, out, lse, *qkv.unbind(), score_mod=relative(table)).dk

    arguments = qkv.detach(), table.detach()
    assert_same(torch.compile(both, fullgraph=True, backend="aot_eager")(*arguments), both(*arguments))


@pytest.mark.parametrize("compiled", [False, True])
def test_it_is_checkpointed(qkv, table, compiled):
    def recomputed(qkv, table):
        return checkpoint(layer, qkv, table, use_reentrant=False)

    run = torch.compile(recomputed, fullgraph=True, backend="aot_eager") if compiled else recomputed
    assert_same(run(qkv, table), layer(qkv, table), qkv, table)


@pytest.mark.parametrize("strict", [False, True])
def test_it_is_exported_and_then_trained(qkv, table, strict, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, qkv, table):
            return layer(qkv, table)

    torch.export.save(torch.export.export(Layer(), (qkv.detach(), table.detach()), strict=strict), tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2").module()
    assert_same(program(qkv, table), layer(qkv, table), qkv, table)


def test_under_vmap_it_sees_each_samples_own_indices(table):
    samples, tables = random(4, 3, 2, 20, 2, 16), random(4, 2, 8)
    expected = torch.stack([layer(*pair) for pair in zip(samples, tables, strict=True)])
    assert_same(torch.vmap(layer)(samples, tables), expected, samples, tables)

    def by_batch(qkv):
        return attend(*qkv.unbind(), score_mod=lambda s, b, h, i, j: s * b)

    assert_same(torch.vmap(by_batch)(samples), torch.stack(list(map(by_batch, samples))))
    each = torch.vmap(torch.func.grad(lambda table, qkv: layer(qkv, table).sum()), (None, 0))(table, samples)
    assert_same(each, torch.stack([torch.autograd.grad(layer(qkv, table).sum(), table)[0] for qkv in samples]))


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_captured_tensors(qkv, table):
    qkv, table = qkv.detach(), table.detach()
    layer(qkv, table)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(qkv, table)
    table.neg_()
    graph.replay()
    assert_same(out, textbook(qkv, relative(table)))


def gated_without_gradient(s, b, h, i, j):
    with torch.no_grad():
        gate, same, distance = torch.sigmoid(3 * s), s.float(), i - j
        distance += 9
    return same * gate + 1 / distance


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def run_eagerly_or_compiled(compiled, score_mod, qkv):
    def run(qkv):
        return attend(*qkv.unbind(), CAUSAL, score_mod=score_mod)

    torch.compiler.reset()
    return (torch.compile(run, backend="aot_eager") if compiled else run)(qkv)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_gradient_passes_through_a_functions_own_no_grad(compiled):
    qkv = random(3, 2, 9, 2, 16)
    found = run_eagerly_or_compiled(compiled, gated_without_gradient, qkv)
    assert_same(found, textbook(qkv, gated_without_gradient), qkv)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_autograd_function_is_refused_and_not_replaced_by_its_forward_pass(compiled):
    with pytest.raises(Exception, match=r"autograd\.Function"):
        run_eagerly_or_compiled(compiled, lambda s, b, h, i, j: Reversal.apply(s), random(3, 2, 9, 2, 16))


def test_a_change_in_place_under_no_grad_is_refused():
    def halved(s, b, h, i, j):
        with torch.no_grad():
            s *= 0.5
        return s

    with pytest.raises(ValueError, match="in place under"):
        run_eagerly_or_compiled(False, halved, random(3, 2, 9, 2, 16))


@pytest.mark.parametrize(
    "by_time",
    [
        lambda s, first, second: s - (first - second).abs().float(),
        lambda s, first, second: (s + first - second).float(),
        lambda s, first, second: torch.where(first > second + 2, -math.inf, s),
        lambda s, first, second: s + second.long() % 3,
        lambda s, first, second: s + (second - first.float()).float(),
    ],
)
def test_float64_timestamps_are_not_rounded_to_float32(by_time):
    qkv, times = random(3, 2, 9, 2, 16), torch.arange(9, dtype=torch.float64, device=DEVICE) + 1.7e9

    def score_mod(s, b, h, i, j):
        return by_time(s, times[i], times[j])

    with pytest.warns(UserWarning, match="in float64"):
        found = run_eagerly_or_compiled(False, score_mod, qkv)
    assert_same(found, textbook(qkv, score_mod), qkv)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.float64])
def test_narrow_integers_overflow_and_float64_tables_stay_on_the_kernels(dtype):
    qkv, table = random(3, 2, 9, 2, 16), (torch.arange(9, device=DEVICE) * 1_234_567_891).to(dtype)

    def score_mod(s, b, h, i, j):
        if dtype is torch.float64:
            return (s + torch.div(table[j], 1e10).clamp(0.1, 0.8).log()).float()
        return s + (table[j] * table[i] - table[i]) % 7 + ~table[j] % 3

    assert_same(run_eagerly_or_compiled(False, score_mod, qkv), textbook(qkv, score_mod), qkv)


def test_a_combined_mask_outlives_a_graph_break():
    def broken(s, b, h, i, j):
        torch._dynamo.graph_break()
        return s * 0.5

    def run(qkv, slopes):
        mask = CAUSAL + attn.bias.ALiBi(slopes)
        return attend(*qkv.unbind(), mask, score_mod=broken), attend(*qkv.unbind(), mask, score_mod=relative(table))

    torch.compiler.reset()
    qkv, table, slopes = random(3, 2, 9, 2, 16), random(2, 8), torch.full((2,), 0.1, device=DEVICE)
    found, expected = torch.compile(run, backend="aot_eager")(qkv, slopes), run(qkv, slopes)
    assert_same(torch.stack(found), torch.stack(expected), qkv, table)
