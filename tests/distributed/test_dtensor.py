"""DTensors through the plain call, on a mesh of 2 x 2 processes."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import attn
from attn.bias import ALiBi, LowerTriangularMask
from tests.distributed.cases import BASE, DOCUMENTS
from tests.harness import arguments, assert_accurate, make_inputs
from tests.harness.call import in_layout, mask_of

pytestmark = pytest.mark.xdist_group("ranks")
R, BATCH, HEADS = Replicate(), Shard(0), Shard(2)
SMALL = BASE.but(queries=9, batch=4, right=0)

# The case, and the placements of Q, of K and V, and of the bias and sinks.
SHARDINGS = {
    "batch-and-heads": (SMALL.but(kv_heads=2, alibi=True, sinks=True, bias="hqk"), [BATCH, HEADS], None, None),
    "sharded-terms": (SMALL.but(sinks=True, bias="bhqk"), [BATCH, HEADS], None, ([BATCH, Shard(1)], [R, Shard(0)])),
    "uneven": (SMALL.but(batch=3, heads=5, keys=(4, 9, 7), alibi=True, keep="bk"), [BATCH, HEADS], None, None),
    "idle-ranks": (SMALL.but(batch=1, queries=DOCUMENTS, sinks=True), [BATCH, HEADS], None, None),
    "more-ranks-than-kv-heads": (SMALL.but(heads=8, kv_heads=2), [HEADS, HEADS], [HEADS, R], None),
    "replicated-kv": (SMALL.but(kv_heads=1), [R, HEADS], [R, R], None),
    "groups": (SMALL.but(heads=8, kv_heads=4, layout="BMGHK", alibi=True, sinks=True), [HEADS, Shard(3)], None, None),
    "paged": (SMALL.but(keys=(20, 9, 33, 12), cache="paged", gradients=()), [BATCH, HEADS], [R, HEADS], None),
}


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2))


def spread(tensor, placements):
    spread = distribute_tensor(tensor.detach(), mesh(), placements, src_data_rank=None)
    return spread.requires_grad_(tensor.requires_grad)


def _check(_, name):
    case, of_query, of_keys, of_terms = SHARDINGS[name]
    inputs = make_inputs(case, "cpu")
    plain, keywords = arguments(case, inputs)
    of_keys, (of_bias, of_sinks) = of_keys or of_query, of_terms or ([R, R], [R, R])
    placements = {"query": of_query, "key": of_keys, "value": of_keys, "sinks": of_sinks}
    leaves = {name: spread(keywords[name], each) for name, each in placements.items() if keywords[name] is not None}
    keywords |= leaves
    if case.bias:
        leaves["bias"] = spread(plain["bias"], of_bias)
        mask = mask_of(case, inputs)
        keywords["attn_bias"] = (mask + ALiBi(inputs.slopes) if case.alibi else mask) + leaves["bias"]
    dout = spread(in_layout(case, inputs.dout), of_query)

    with CommDebugMode() as communication:
        out, lse = attn.memory_efficient_attention(**keywords, return_lse=True)
        gradients = torch.autograd.grad(out, [leaves[name] for name in plain], dout) if plain else []
    assert communication.get_total_counts() == 0
    assert list(out.placements) == of_query
    results = {"out": out.full_tensor().view(inputs.dout.shape), "lse": lse.full_tensor().flatten(1, -2)}
    for name, gradient in zip(plain, gradients, strict=True):
        results[f"d{name}"] = gradient.full_tensor().view(plain[name].shape)
    assert_accurate(results, case, inputs)


@pytest.mark.parametrize("name", SHARDINGS)
def test_matches_one_device_with_no_communication(ranks, name):
    ranks.run(4, _check, name)


def operands(placements=(BATCH, HEADS)):
    torch.manual_seed(0)
    whole = [torch.randn(2, 9, 4, 8, requires_grad=True) for _ in range(3)]
    return whole, [spread(tensor, placements) for tensor in whole]


def assert_same(sharded, whole):
    torch.testing.assert_close([tensor.full_tensor() for tensor in sharded], list(whole))


def _siblings(_):
    (whole, sharded), mask = operands(), LowerTriangularMask()

    def by_hand(tensors):
        out, lse = attn.memory_efficient_attention_forward_requires_grad(*tensors, mask)
        return out, lse, *attn.memory_efficient_attention_backward(out, out, lse, *tensors, mask)

    assert attn.explain(*sharded, mask).backward == "reference"
    assert_same(by_hand(sharded), by_hand(whole))
    out = torch.empty_like(sharded[0])
    assert attn.memory_efficient_attention_forward(*sharded, mask, out=out) is out
    assert_same([out], by_hand(whole)[:1])
    codes = [attn.QuantizedKV.quantize(tensor, "int8") for tensor in whole[1:]]
    attend = attn.memory_efficient_attention_forward
    assert_same([attend(sharded[0], *codes)], [attend(whole[0], *codes)])


def test_the_sibling_functions(ranks):
    ranks.run(4, _siblings)


def _sdpa(_):
    whole, sharded = operands([BATCH, Shard(1)])
    with CommDebugMode() as communication:
        out = attn.scaled_dot_product_attention(*sharded, is_causal=True)
    assert communication.get_total_counts() == 0 and out.placements == sharded[0].placements
    assert_same([out], [torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True)])


def test_sdpa_with_sharded_heads(ranks):
    ranks.run(4, _sdpa)


def _compiled(_):
    whole, sharded = operands()

    def attend(query, key, value):
        return attn.memory_efficient_attention(query, key, value, LowerTriangularMask() + ALiBi(torch.ones(4)))

    out, expected = torch.compile(attend, backend="aot_eager", fullgraph=True)(*sharded), attend(*whole)
    gradients = torch.autograd.grad(out, sharded, out.detach())
    assert_same([out, *gradients], [expected, *torch.autograd.grad(expected, whole, expected.detach())])


def test_compiles_to_one_graph(ranks):
    ranks.run(4, _compiled)


def _functions(_, layout):
    heads, placements = ((4,), [BATCH, HEADS]) if layout == "BMHK" else ((2, 2), [BATCH, Shard(3)])
    torch.manual_seed(0)
    whole = [torch.randn(shape, requires_grad=True) for shape in [(2, 40, *heads, 8)] * 3 + [(4, 5)]]
    sharded = [*(spread(tensor, placements) for tensor in whole[:3]), spread(whole[3], [R, R])]
    mask = attn.bias.FunctionMask(lambda b, h, i, j: (i + j) % (2 + b + h) > 0, 40, 40, batch=2, heads=4, device="cpu")
    mask &= attn.bias.BlockSparseMask(torch.rand(2, *heads, 3, 3) < 0.7, 16)

    def attend(query, key, value, table):
        def score_mod(s, b, h, i, j):
            return s * (1 + b) + table[h, j % 5]

        return attn.memory_efficient_attention(query, key, value, mask, score_mod=score_mod)

    run = attend if layout == "BMHK" else torch.compile(attend, backend="aot_eager", fullgraph=True)
    out, expected = run(*sharded), attend(*whole)
    gradients = torch.autograd.grad(out, sharded, out.detach())
    assert_same([out, *gradients], [expected, *torch.autograd.grad(expected, whole, expected.detach())])


@pytest.mark.parametrize("layout", ["BMHK", "BMGHK"])
def test_functions_see_the_whole_problems_indices(ranks, layout):
    ranks.run(4, _functions, layout)


def _dropout(_):
    ones, identity = torch.ones(4, 16, 4, 16), torch.eye(16)[:, None].expand(4, 16, 4, 16)
    torch.manual_seed(0)
    out = attn.memory_efficient_attention(*(spread(x, [BATCH, HEADS]) for x in (ones, ones, identity)), p=0.5)
    return len(out.full_tensor().transpose(1, 2).reshape(16, -1).unique(dim=0))


def test_ranks_with_one_seed_draw_different_dropout_masks(ranks):
    assert ranks.run(4, _dropout) == [16] * 4


def _refusals(_):
    whole, (query, key, value) = operands()
    partial = DTensor.from_local(whole[0], mesh(), [R, Partial()])
    six, three = (spread(torch.ones(2, 9, heads, 8), [R, HEADS]) for heads in (6, 3))
    for message, tensors, options in [
        ("context_parallel_attention", operands([R, Shard(1)])[1], {}),
        ("query may be sharded over its batch or heads", [partial] * 3, {}),
        ("key must be replicated, or sharded over the same", [query, spread(whole[1], [HEADS, BATCH]), value], {}),
        ("2 ranks cannot share out 6 heads of query and 3 of key", [six, three, three], {}),
        ("key is placed as .* replicate it", [six, *[spread(torch.ones(2, 9, 1, 8), [R, HEADS])] * 2], {}),
        ("sinks requires grad", [query, key, value], {"sinks": torch.zeros(4, requires_grad=True)}),
        ("out must be a DTensor", [six] * 3, {"out": torch.empty(2, 9, 6, 8)}),
    ]:
        with pytest.raises(ValueError, match=message):
            attn.memory_efficient_attention(*tensors, **options)
    with pytest.raises(ValueError, match="query must be a plain tensor"):
        attn.distributed.context_parallel_attention(query, key, value)


def test_shardings_that_would_need_communication_are_refused(ranks):
    ranks.run(4, _refusals)


def _huge_fill(_):
    torch.manual_seed(0)
    plain, bias = torch.randn(4, 2, 8, 2, 8), torch.zeros(8, 8)
    bias[:2] = torch.finfo(torch.float32).min
    results = []
    for query, key, value, dout in (plain, [spread(tensor, [BATCH, HEADS]) for tensor in plain]):
        out, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, value, bias)
        results.append([attn.attention_backward(dout, out, x, query, key, value, bias).dv for x in (lse, lse.clone())])
    torch.testing.assert_close([dv.full_tensor() for dv in results[1]], results[0])


def test_a_backward_pass_by_hand_under_a_huge_fill(ranks):
    ranks.run(4, _huge_fill)
