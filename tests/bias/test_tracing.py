"""Biases under torch.compile and torch.export."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from attn import bias
from attn.bias._lower import lower
from tests.bias.masks import BUILDERS, ints, sample

# The sizes of the first differ from one another, or compiled code would take their equality for a rule.
LENGTHS = [([5, 7, 6, 8, 9], [9, 7, 8, 8, 11]), ([1, 1], [1, 4]), ([3, 0, 4], [6, 2, 20])]
every_class = pytest.mark.parametrize("cls", BUILDERS, ids=lambda cls: cls.__name__)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def digest(mask, query, key):
    """Every field of the lowered mask that a result depends on, as tensors."""
    spec = lower(mask, query.shape[0], query.shape[1], key.shape[1], query.device, query)
    fields = spec._replace(max_q=None, max_k=None)._asdict().items()
    return {name: query.new_zeros(()) + value for name, value in fields if value is not None}


def inputs(cls, lengths):
    built = BUILDERS[cls](*lengths)
    return built.mask, torch.zeros(1, built.shape[0]), torch.zeros(1, built.k_len)


def compiled(function):
    counter = CompileCounter()
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter


def assert_compiles_once(function, calls):
    traced, counter = compiled(function)
    for args in calls:
        torch.testing.assert_close(traced(*args), function(*args))
    assert counter.frame_count == 1


@every_class
def test_one_graph_serves_all_lengths(cls):
    assert_compiles_once(digest, [inputs(cls, lengths) for lengths in LENGTHS])


def test_compiled_code_keeps_the_bounds_and_sees_writes():
    def bounded(mask, query):
        spec = lower(mask, 1, query.shape[0], 16, query.device)
        return spec.k_lengths + spec.max_q

    traced, _ = compiled(bounded)
    mask = bias.BlockDiagonalPaddedKeysMask.from_seqlens([2, 3], 8, [4, 5], device="cpu")
    assert traced(mask, torch.zeros(5)).tolist() == [7, 8]
    mask.k_seqinfo.seqlen.add_(1)
    assert traced(mask, torch.zeros(5)).tolist() == [8, 9]
    mask.k_seqinfo.seqlen = ints(1, 2)
    assert traced(mask, torch.zeros(5)).tolist() == [4, 5]


def test_compiled_code_still_rejects_a_mask_that_disagrees():
    traced = torch.compile(digest, backend="eager", dynamic=True)
    mask, query, key = inputs(bias.BlockDiagonalMask, LENGTHS[0])
    traced(mask, query, key)
    with pytest.raises(ValueError, match="covers 43 rows of key, but key has 42"):
        traced(mask, query, key[:, 1:].clone())


BUILT_INSIDE = {
    "causal": lambda table, dense: bias.LowerTriangularMask(),
    "add_bias": lambda table, dense: bias.LowerTriangularMask().add_bias(dense),
    "windows": lambda table, dense: bias.LowerTriangularFromBottomRightMask().make_local_attention(4),
    "two sides": lambda table, dense: bias.LocalAttentionFromBottomRightMask(2, dense.shape[0]),
    "packed": lambda table, dense: bias.SequenceMask(cu_seqlens_q=table, causal=True, max_seqlen_q=dense.shape[0]),
    "static cache": lambda table, dense: bias.SequenceMask(causal=True, offset=table[1].long()),
    "paged": lambda table, dense: bias.SequenceMask(
        cu_seqlens_q=table, key_lengths=table[1:], block_tables=table[1:, None], page_size=1, window_left=3
    ),
    "mask first": lambda table, dense: (
        (bias.LowerTriangularMask() + bias.ALiBi(dense[0]) + dense + dense) & (dense > 0)
    ),
    "tensor first": lambda table, dense: (dense > 0) & (dense + bias.LowerTriangularMask()),
}


@pytest.mark.parametrize("name", BUILT_INSIDE)
def test_masks_built_inside_compiled_code(name):
    def model(table, dense, query):
        return digest(BUILT_INSIDE[name](table, dense), query, query)

    tables = [ints(0, 2, 7), ints(0, 1, 5, 9)]
    assert_compiles_once(model, [(t, torch.randn(int(t[-1]), int(t[-1])), torch.zeros(1, int(t[-1]))) for t in tables])


def test_packed_masks_built_inside_compiled_code():
    def model(first, second):
        mask, packed = bias.BlockDiagonalMask.from_tensor_list([first, second])
        return digest(mask.make_causal(), packed, packed), mask.split(packed)

    args = torch.randn(2, 3), torch.randn(1, 4)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(*args), model(*args))


def test_an_input_mask_combines_inside_compiled_code():
    def model(mask, query, key):
        return digest((mask + key) & (key < 1), query, key)

    assert_compiles_once(model, [inputs(bias.BlockDiagonalCausalMask, lengths) for lengths in LENGTHS])


@pytest.mark.parametrize("region", ["checkpoint", "keyword", "nested"])
def test_a_mask_passes_through_higher_order_operators(region):
    def layer(query, mask):
        return digest(mask + query, query, query)["bias"].sin()

    nested = torch.compiler.nested_compile_region(layer)

    def model(query, mask):
        if region == "nested":
            return nested(query, mask)
        args, kwargs = ((), {"mask": mask}) if region == "keyword" else ((mask,), {})
        return checkpoint(layer, query, *args, use_reentrant=False, **kwargs)

    args = torch.randn(1, 5, requires_grad=True), bias.BlockDiagonalMask.from_seqlens([2, 3], device="cpu")
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(*args), layer(*args))


def test_a_users_subclass_compiles():
    class Ones(bias.AttentionBias):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            return torch.ones(shape, dtype=dtype, device=device)

    assert_compiles_once(digest, [(Ones(), torch.zeros(1, n), torch.zeros(1, n + 2)) for n in (3, 8)])


class Digest(torch.nn.Module):
    def forward(self, mask, query, key):
        return digest(mask, query, key)


def export(args, **options):
    shapes = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(args):
        shapes[tensor] = [torch.export.Dim.AUTO] * tensor.ndim
    return torch.export.export(Digest(), args, dynamic_shapes=shapes, **options)


@pytest.mark.parametrize(
    ("cls", "strict"),
    [
        (bias.LowerTriangularMaskWithTensorBias, False),
        (bias.BlockDiagonalCausalLocalAttentionMask, False),
        (bias.BlockDiagonalCausalMask, True),
        (bias.BlockDiagonalCausalWithOffsetPaddedKeysMask, False),
        (bias.PagedBlockDiagonalCausalWithOffsetGappyKeysMask, False),
        (bias.SequenceMask, False),
    ],
)
def test_an_exported_program_serves_other_lengths(cls, strict):
    program = export(inputs(cls, LENGTHS[0]), strict=strict).module()
    args = inputs(cls, LENGTHS[2])
    torch.testing.assert_close(program(*args), digest(*args))


def test_masks_combine_in_strict_export():
    class Combine(torch.nn.Module):
        def forward(self, x):
            return digest((x > 0) & (bias.LowerTriangularMask() + x), x, x)

    x = torch.randn(1, 3)
    torch.testing.assert_close(torch.export.export(Combine(), (x,), strict=True).module()(x), Combine()(x))


def test_an_exported_program_survives_saving():
    def combined(lengths):
        mask, query, key = inputs(bias.BlockDiagonalCausalMask, lengths)
        return mask + bias.ALiBi(torch.rand(2)) + torch.rand(key.shape), query, key

    stored = io.BytesIO()
    torch.export.save(export(combined(LENGTHS[0])), stored)
    args = combined(LENGTHS[2])
    torch.testing.assert_close(torch.export.load(stored).module()(*args), digest(*args))


def test_another_rule_or_sharing_is_another_structure():
    structure = pytree.tree_structure
    shared, apart = bias.BlockDiagonalMask.from_seqlens([2, 3]), bias.BlockDiagonalMask.from_seqlens([2, 3], [2, 3])
    assert structure(shared) == structure(bias.BlockDiagonalMask.from_seqlens([9]))
    assert structure(shared) != structure(apart)
    assert structure(shared.make_local_attention(2)) != structure(shared.make_local_attention(3))


def test_export_refuses_to_freeze_the_lengths_of_a_split():
    class Split(torch.nn.Module):
        def forward(self, mask, x):
            return mask.split(x)

    with pytest.raises(ValueError, match="would freeze the lengths"):
        torch.export.export(Split(), (bias.BlockDiagonalMask.from_seqlens([2, 3]), torch.zeros(1, 5)))


@every_class
def test_mapping_over_leaves_loses_nothing(cls):
    built = sample(cls)
    mapped = pytree.tree_map(torch.clone, built.mask)
    assert type(mapped) is cls
    assert torch.equal(mapped.materialize(built.shape), built.mask.materialize(built.shape))
    assert lower(mapped, *built.call).max_q == lower(built.mask, *built.call).max_q
