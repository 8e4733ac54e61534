"""`FunctionMask` and `BlockSparseMask` as objects. `tests/conformance` holds each backend's results under them."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import attn
from attn import bias
from attn import memory_efficient_attention as attend
from attn.bias import BlockSparseMask, FunctionMask, LowerTriangularMask, SequenceMask, _bitmaps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# `torch.save(storable(), STORED)` by the release that added these classes. Never regenerate it.
STORED = Path(__file__).with_name("blocks-0.2.pt")
SPANS = torch.tensor([[j // 50 * 50, j // 50 * 50 + 70] for j in range(200)])


def prefix(b, h, i, j):
    return (i >= j) | (j < 30 + 40 * b + h)


def stripes(b, h, i, j):
    return (i + 2 * j) % 7 < 3


def dense(rule, *shape):
    return rule(*torch.meshgrid(*map(torch.arange, shape), indexing="ij")).expand(shape)


def seen(mask, *shape):
    return mask.materialize(shape) == 0


def enlarged(blocks, rows, columns, queries, keys):
    return blocks.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :queries, :keys]


def coins(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) < 0.6


def inputs(batch, rows, heads=2):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, batch, rows, heads, 16, generator=generator).to(DEVICE).requires_grad_()


def with_gradient(out, qkv):
    return out, *torch.autograd.grad(out.square().sum(), qkv)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (64, 128), (130, 77), (0, 5)])
@pytest.mark.parametrize("rule", [prefix, stripes])
def test_a_rule_is_kept_exactly(rule, queries, keys):
    mask = FunctionMask(rule, queries, keys, batch=2, heads=3)
    assert torch.equal(seen(mask, 2, 3, queries, keys), dense(rule, 2, 3, queries, keys))


def test_strips_and_bands_change_nothing(monkeypatch):
    whole = FunctionMask(stripes, 200, 450, batch=2)
    monkeypatch.setattr(_bitmaps, "STRIP", 3)
    monkeypatch.setattr(_bitmaps, "WHOLE", 3)
    monkeypatch.setattr(_bitmaps, "BAND", 7)
    cut = FunctionMask(lambda b, h, i, j: (i + j.mul_(2)) % 7 < 3, 200, 450, batch=2)
    assert torch.equal(seen(cut, 2, 1, 200, 450), dense(stripes, 2, 1, 200, 450))
    assert len(cut._bitmaps) == len(whole._bitmaps)


def test_the_tables_are_as_kernels_expect():
    mask = FunctionMask(lambda b, h, i, j: i >= j, 200, 192, device=DEVICE)
    assert mask._blocks[0, 0].tolist() == [
        [2, 0, 0],
        [1, 2, 0],
        [1, 1, 2],
        [1, 1, 1],
    ]  # the last rows are few, but full
    hidden, full, diagonal = [[[word % 2**64 for word in side] for side in entry] for entry in mask._bitmaps.tolist()]
    assert (hidden, full) == ([[0] * 64] * 2, [[2**64 - 1] * 64] * 2)
    assert diagonal == [[2 ** (row + 1) - 1 for row in range(64)], [2**64 - 2**column for column in range(64)]]


def test_a_rule_sees_scalars_and_never_reads_outside():
    def in_span(b, h, i, j):
        first, last = SPANS[j]
        return (i >= SPANS[j][0]) & (i >= first) & (i < last) & (SPANS[..., 0][i + 1000] == 150)

    expected = dense(lambda b, h, i, j: (i >= SPANS[j, 0]) & (i < SPANS[j, 1]), 1, 1, 200, 200)
    assert torch.equal(seen(FunctionMask(in_span, 200, 200), 1, 1, 200, 200), expected)
    assert seen(FunctionMask(lambda b, h, i, j: True, 3, 3), 3, 3).all()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda b, h, i, j: i >= j and j < 3, r"in `.*i >= j and j < 3.*`, asks for a value"),
        (lambda b, h, i, j: [True, False][j], "a list's index"),
        (lambda b, h, i, j: torch.rand(()) < 0.5, "random numbers"),
        (lambda b, h, i, j: i - j, r"one bool, not torch.int64 \[\]"),
        (lambda b, h, i, j: SPANS[j] > 0, r"one bool, not torch.bool \[2\]"),
        (lambda b, h, i, j: None, "one bool, not NoneType"),
    ],
)
def test_an_unusable_rule_is_refused_with_its_line(rule, message):
    with pytest.raises(ValueError, match=rf"mask_mod.*{message}.*test_blocks.py, line \d+"):
        FunctionMask(rule, 5, 5)


def test_the_limits_on_memory(monkeypatch):
    with pytest.raises(ValueError, match="may have 268435456 blocks"):
        FunctionMask(stripes, 2**27, 2**27)
    monkeypatch.setattr(_bitmaps, "MAX_BITMAPS", 10)
    noise = coins(256, 256)
    FunctionMask(stripes, 256, 256)
    with pytest.raises(ValueError, match="more than 10 different partly hidden blocks"):
        FunctionMask(lambda b, h, i, j: noise[i, j], 256, 256)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FunctionMask(None, 4, 4), "mask_mod must be a function"),
        (lambda: FunctionMask(prefix, -1, 4), "queries must be at least 0"),
        (lambda: FunctionMask(prefix, 4, 4, heads=2.0), "heads must be an int"),
        (lambda: BlockSparseMask(torch.ones(2, 2), 16), "blocks must be bool"),
        (lambda: BlockSparseMask([[True]], 16), "blocks must be a bool tensor"),
        (lambda: BlockSparseMask(coins(2, 2), 8), "block_size must be at least 16"),
        (lambda: BlockSparseMask(coins(2, 2), (16, 512)), "block_size must be at most 256"),
        (lambda: FunctionMask(prefix, 4, 4, batch=2) & FunctionMask(prefix, 4, 4, batch=3), "cannot combine"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_mask_that_does_not_fit_is_named_after_one_that_does():
    qkv = inputs(3, 40)
    attend(*qkv, FunctionMask(prefix, 40, 40, batch=3, heads=2))
    attend(*qkv, BlockSparseMask(coins(3, 2, 3, 3).to(DEVICE), 16))
    for mask, message in [
        (FunctionMask(prefix, 39, 40, batch=3, heads=2), "covers 39 queries, but the call has 40"),
        (FunctionMask(prefix, 40, 40, batch=2, heads=2), r"is for \[2, 2\] sequences and heads"),
        (FunctionMask(prefix, 40, 40, batch=3, heads=4), r"is for \[3, 4\] sequences and heads"),
        (FunctionMask(prefix, 40, 40, batch=3, heads=2, device=DEVICE).to("meta"), "is on meta"),
        (BlockSparseMask(coins(3, 2, 3, 2), 16), "covers 32 keys, but the call has 40"),
        (BlockSparseMask(coins(3, 3), 32), r"has \[3, 3\] blocks, but 40 queries and 40 keys make \[2, 2\]"),
        (BlockSparseMask(coins(3, 3, 3).to(DEVICE), 16), r"is for \[3\] sequences and heads"),
        (BlockSparseMask(coins(2, 2), 24) & BlockSparseMask(coins(2, 2), 32), "share no divisor"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(*qkv, mask)
    with pytest.raises(ValueError, match="covers 20 queries, but a sequence has 30"):
        attend(*qkv[:, :1], bias.BlockDiagonalMask.from_seqlens([10, 30]) & FunctionMask(stripes, 20, 40))
    with pytest.raises(NotImplementedError, match="does not take a FunctionMask"):
        attend(*qkv.detach().repeat(1, 1, 1, 1, 4).bfloat16(), FunctionMask(stripes, 40, 40), precision="fp8")


def test_they_combine_with_everything():
    shape, first, second = (2, 2, 100, 100), coins(2, 4, 2), coins(2, 1, 3, 4)
    keep, term, slopes = coins(100), torch.linspace(-1, 1, 100), torch.tensor([0.1, 0.2])
    rules = FunctionMask(prefix, 100, 120, batch=2, heads=2), FunctionMask(stripes, 130, 100)
    sparse = BlockSparseMask(first, (32, 64)), BlockSparseMask(second, (48, 32))
    mask = ((rules[0] + term) & sparse[0] & keep & (LowerTriangularMask() + bias.ALiBi(slopes)) & rules[1]) + sparse[1]
    shown = dense(prefix, *shape) & dense(stripes, *shape) & keep
    shown = shown & enlarged(first, 32, 64, 100, 100) & enlarged(second, 48, 32, 100, 100)
    expected = (LowerTriangularMask() + bias.ALiBi(slopes) + term) & shown
    torch.testing.assert_close(mask.materialize(shape), expected.materialize(shape))
    qkv = inputs(2, 100)
    assert_same(*[with_gradient(attend(*qkv, each.to(DEVICE)), qkv) for each in (mask, expected)])


def test_indices_count_inside_packed_sequences():
    lengths, blocks = [70, 0, 33], coins(3, 1, 5, 5)
    mask = (
        bias.BlockDiagonalMask.from_seqlens(lengths)
        & FunctionMask(prefix, 70, 70, batch=3, heads=1)
        & BlockSparseMask(blocks, 16)
    )
    each = dense(prefix, 3, 1, 70, 70) & enlarged(blocks, 16, 16, 70, 70)
    expected = torch.block_diag(*[own[0, :length, :length] for own, length in zip(each, lengths, strict=True)])
    assert torch.equal(seen(mask, 103, 103), expected)
    assert torch.equal(seen(mask, 1, 2, 103, 103)[0, 1], expected)
    qkv = inputs(1, 103)
    assert_same(attend(*qkv, mask.to(DEVICE)), attend(*qkv, expected.to(DEVICE)))


def test_indices_count_inside_paged_sequences():
    tables, lengths = torch.tensor([[2, 0], [1, 3]]).int(), torch.tensor([20, 30]).int()
    mask = SequenceMask(key_lengths=lengths, block_tables=tables, page_size=16) & FunctionMask(stripes, 3, 32)
    query, cache = inputs(2, 3)[0].detach(), inputs(4, 16)[1].detach()
    keep = dense(stripes, 2, 1, 3, 32) & (torch.arange(32) < lengths.view(2, 1, 1, 1))
    gathered, flat = cache[tables].flatten(1, 2), cache.flatten(0, 1).expand(2, -1, -1, -1)
    expected = attend(query, gathered, gathered, keep.to(DEVICE))
    assert_same(attend(query, cache, cache, mask.to(DEVICE)), expected)
    assert_same(attend(query, flat, flat, mask.materialize((2, 1, 3, 64), device=DEVICE)), expected)


def test_weights_and_higher_derivatives_see_them():
    qkv, mask = inputs(1, 40), FunctionMask(stripes, 40, 40) & BlockSparseMask(coins(3, 3).to(DEVICE), 16)
    found = []
    for each in (mask, mask.materialize((40, 40), device=DEVICE) == 0):
        (first,) = torch.autograd.grad(attend(*qkv, each).square().sum(), qkv, create_graph=True)
        tangent = torch.func.jvp(lambda x, each=each: attend(*x, each), (qkv.detach(),), (first.detach(),))[1]
        found.append((attn.attention_weights(*qkv[:2], each), *with_gradient(first, qkv), tangent))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def storable():
    checkered = torch.tensor([[True, False], [False, True]])
    rule = FunctionMask(prefix, 70, 70, batch=2, device="cpu")
    return [rule, BlockSparseMask(checkered, (64, 48)), LowerTriangularMask() & rule & BlockSparseMask(checkered, 35)]


def test_they_are_copied_and_stored():
    fresh = storable()
    rebuilt = pytree.tree_unflatten(*pytree.tree_flatten(fresh))
    for twins in (torch.load(STORED), pickle.loads(pickle.dumps(fresh)), copy.deepcopy(fresh), rebuilt):
        for twin, mask in zip(twins, fresh, strict=True):
            assert type(twin) is type(mask)
            assert torch.equal(seen(twin, 2, 1, 70, 70), seen(mask, 2, 1, 70, 70))
    moved = pytree.tree_leaves([mask.to("meta") for mask in fresh])
    assert all(leaf.is_meta for leaf in moved if isinstance(leaf, torch.Tensor))


def test_they_are_plotted():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = bias.plot(FunctionMask(prefix, 70, 70, batch=2, heads=2), (70, 70), ax=figure.subplots())
    assert axes.images[0].get_array().mask.tolist() == (~dense(prefix, 1, 1, 70, 70))[0, 0].tolist()


def test_a_mask_from_inference_mode_can_be_trained_with():
    with torch.inference_mode():
        mask = FunctionMask(prefix, 40, 40, heads=1) & FunctionMask(stripes, 40, 40)
    qkv, keep = inputs(1, 40), (dense(prefix, 1, 1, 40, 40) & dense(stripes, 1, 1, 40, 40)).to(DEVICE)
    assert_same(*[with_gradient(attend(*qkv, each), qkv) for each in (mask, keep)])


def test_one_graph_serves_masks_that_are_made_outside():
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, rule, stance in ((135, stripes, "default"), (270, prefix, "fail_on_recompile")):
        blocks = BlockSparseMask(coins(rows // 16 + 1, rows // 16 + 1).to(DEVICE), 16)
        qkv, mask = inputs(1, rows), FunctionMask(rule, rows, rows, batch=1, heads=1) & blocks
        query = qkv[0].detach().clone()
        with torch.compiler.set_stance(stance):
            assert_same(compiled(query, query, query, mask), attend(query, query, query, mask))


def test_they_are_made_inside_a_graph_and_under_vmap():
    def layer(qkv, documents, blocks):
        rule = FunctionMask(lambda b, h, i, j: documents[i] == documents[j], 70, 70)
        return attend(*qkv.unbind(), rule & FunctionMask(prefix, 70, 70, heads=2) & BlockSparseMask(blocks, 32))

    torch.compiler.reset()
    compiled, qkv = torch.compile(layer, fullgraph=True, backend="eager"), inputs(1, 70)
    documents, blocks = (
        torch.stack([torch.arange(70) // 9, torch.arange(70) // 66]).to(DEVICE),
        coins(2, 3, 3).to(DEVICE),
    )
    expected = [layer(qkv, *pair) for pair in zip(documents, blocks, strict=True)]
    assert_same(torch.vmap(layer, (None, 0, 0))(qkv, documents, blocks), torch.stack(expected))
    for pair, out in zip(zip(documents, blocks, strict=True), expected, strict=True):
        assert_same(with_gradient(compiled(qkv, *pair), qkv), with_gradient(out, qkv))


def test_they_are_inputs_of_an_exported_program():
    class Layer(torch.nn.Module):
        def forward(self, x, mask):
            return attend(x, x, x, mask)

    x = inputs(1, 40)[0].detach()
    masks = [
        FunctionMask(rule, 40, 40, batch=1, heads=1, device=DEVICE) & BlockSparseMask(coins(2, 2).to(DEVICE), 32)
        for rule in (prefix, stripes)
    ]
    assert_same(torch.export.export(Layer(), (x, masks[0])).module()(x, masks[1]), Layer()(x, masks[1]))


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_blocks_and_a_rule_made_in_it():
    qkv, documents, blocks = inputs(1, 70).detach(), torch.arange(70, device="cuda") // 9, coins(3, 3).cuda()

    def layer():
        rule = FunctionMask(lambda b, h, i, j: documents[i] == documents[j], 70, 70)
        return attend(*qkv, rule & BlockSparseMask(blocks, 32))

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer()
    documents //= 3
    blocks.logical_not_()
    graph.replay()
    assert_same(out, layer())


@pytest.mark.gpu
def test_a_long_rule_is_built_in_under_a_gigabyte():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = FunctionMask(
        lambda b, h, i, j: ((i // 128 - j // 128).abs() <= 6) & ((i % 128 - j % 128).abs() <= 6), 2**17, 2**17
    )
    assert torch.cuda.max_memory_allocated() - before < 10**9
    assert len(mask._bitmaps) == 5


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("sizes", "missing"), [({"batch": 2}, "heads=3"), ({"heads": 3}, "batch=2")])
def test_a_rule_that_reads_an_index_of_unknown_size_is_refused_by_a_call_with_several(sizes, missing, compiled):
    def run(x):
        both = FunctionMask(stripes, 40, 40, device=DEVICE) & FunctionMask(prefix, 40, 40, **sizes, device=DEVICE)
        return attend(x, x, x, LowerTriangularMask() & both)

    torch.compiler.reset()
    with pytest.raises(ValueError, match=missing):
        (torch.compile(run, backend="aot_eager") if compiled else run)(torch.ones(2, 40, 3, 16, device=DEVICE))


def test_packed_sequences_count_as_a_batch_for_a_rule():
    x = torch.ones(1, 40, 1, 16, device=DEVICE)
    with pytest.raises(ValueError, match="batch=2"):
        attend(x, x, x, bias.BlockDiagonalMask.from_seqlens([10, 30]) & FunctionMask(prefix, 40, 40))


def test_materialize_does_not_share_the_first_pattern_either():
    for shape, missing in (((2, 1, 9, 9), "batch=2"), ((1, 3, 9, 9), "heads=3")):
        with pytest.raises(ValueError, match=missing):
            FunctionMask(prefix, 9, 9).materialize(shape)


def test_a_pattern_is_shared_if_that_is_asked_for_or_the_rule_reads_neither_index():
    from torch.nn.attention.flex_attention import and_masks

    def first(b, h, i, j):
        return prefix(0, 0, i, j) & torch.ones_like(h, dtype=torch.bool, device=b.device)

    x = torch.randn(2, 40, 3, 16, device=DEVICE)
    expected = attend(x, x, x, dense(prefix, 1, 1, 40, 40).to(DEVICE))
    for mask in (FunctionMask(prefix, 40, 40, batch=1, heads=1), FunctionMask(and_masks(first), 40, 40)):
        torch.testing.assert_close(attend(x, x, x, mask), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_told_that_it_cannot_record_a_rule():
    x = torch.ones(1, 40, 1, 16, device=DEVICE)
    with pytest.raises(NotImplementedError, match=r"use torch\.export"):
        torch.jit.trace(lambda x: attend(x, x, x, FunctionMask(stripes, 40, 40)), x)
