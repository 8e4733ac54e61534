import inspect
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

from attn import scaled_dot_product_attention as ours
from attn.integrations import _sdpa

SHAPES = {  # the dimensions before the length: of query, key and value
    "none": ((), (), ()),
    "heads": ((3,), (3,), (3,)),
    "usual": ((2, 3), (2, 3), (2, 3)),
    "two batch dims": ((2, 2, 3), (2, 2, 3), (2, 2, 3)),
    "shared keys": ((2, 3), (1, 1), (1, 1)),
    "shared query": ((1, 1), (2, 3), (2, 3)),
    "mixed ranks": ((2, 1, 3), (2, 3), ()),
    "gqa": ((2, 6), (2, 2), (2, 2)),
    "gqa with other value heads": ((2, 6), (2, 2), (2, 3)),
    "empty batch": ((0, 3), (0, 3), (0, 3)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def theirs(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def operands(name="usual"):
    tails = (5, 8), (7, 8), (7, 4)
    return [torch.randn(*lead, *tail, requires_grad=True) for lead, tail in zip(SHAPES[name], tails, strict=True)]


def check(tensors, attend=ours, **options):
    leaves = [x for x in tensors if x is not None and x.requires_grad]
    outs = attend(*tensors, **options), theirs(*tensors, **options)
    assert_close(*((out, *torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)) for out in outs))
    return outs[0]


def test_the_parameters_are_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    parameters = inspect.signature(ours).parameters.values()
    assert [each.name for each in parameters] == [each.name for each in schema]
    assert [each.default for each in parameters][3:] == [each.default_value for each in schema][3:]
    assert [each.kind is each.KEYWORD_ONLY for each in parameters] == [each.kwarg_only for each in schema]


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
@pytest.mark.parametrize("name", SHAPES)
def test_results_and_gradients_are_torchs(name, masking):
    keep = torch.rand(5, 7) < 0.6
    keep[2] = False
    mask = {"bool": keep, "float": torch.randn(5, 7, requires_grad=True)}.get(masking)
    options = {"is_causal": masking == "causal", "scale": 0.4, "enable_gqa": "gqa" in name}
    assert check([*operands(name), mask], **options).is_contiguous()


@pytest.mark.parametrize("shape", [(1, 7), (3, 5, 7), (2, 1, 1, 7), (2, 1, 3, 5, 1), (1, 1, 1, 5, 7)])
def test_masks_broadcast(shape):
    check([*operands("two batch dims"), torch.randn(shape, requires_grad=True)])


def test_a_transposed_query_gives_a_result_that_transposes_back_for_free():
    query, key, value = (x.transpose(1, 2) for x in torch.randn(3, 2, 5, 3, 8, requires_grad=True))
    assert check([query, key, value]).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_torchs_causal_biases(make, diagonal):
    tensors = operands()
    assert_close(ours(*tensors, make(5, 7)), theirs(*tensors, torch.ones(5, 7, dtype=torch.bool).tril(diagonal)))


def test_a_mask_and_is_causal_both_apply():
    tensors, bias, causal = operands(), torch.randn(5, 7), torch.ones(5, 7, dtype=torch.bool).tril()
    assert_close(ours(*tensors, bias, is_causal=True), theirs(*tensors, bias + causal.log()))
    assert_close(ours(*tensors, bias > 0, is_causal=True), theirs(*tensors, (bias > 0) & causal))


def test_dropout_scales_what_it_keeps():
    query, key, _ = operands()
    out, weights = ours(query, key, torch.eye(7), None, 0.5), theirs(query, key, torch.eye(7))
    assert_close(out, 2 * weights * (out != 0))
    assert 0.35 < (out == 0).float().mean() < 0.65


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(is_causal):
    query, key = torch.randn(7, 4, 8, requires_grad=True), torch.randn(9, 2, 8, requires_grad=True)
    q, k = (
        torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 3, len(rows)])).transpose(1, 2)
        for rows in (query, key)
    )
    options = {"is_causal": is_causal, "enable_gqa": True}
    out = ours(q, k, k, **options).transpose(1, 2).values()
    with pytest.raises(ValueError, match="dropout_p must be"):
        ours(q, k, k, dropout_p=2, **options)
    parts = zip(query.transpose(0, 1).tensor_split([3], 1), key.transpose(0, 1).tensor_split([3], 1), strict=True)
    expected = torch.cat([theirs(q, k, k, **options) for q, k in parts], 1).transpose(0, 1)
    assert_close(*((x, *torch.autograd.grad(x.square().sum(), (query, key))) for x in (out, expected)))


def test_it_compiles_whole():
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    check(operands(), compiled, is_causal=True)
    check([*operands("gqa"), torch.randn(2, 1, 5, 7)], compiled, enable_gqa=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gqa", {}, "6, 2 and 2 heads: that needs enable_gqa=True"),
        ("shared query", {"enable_gqa": True}, "must divide"),
        ("usual", {"attn_mask": torch.ones(5, 7, dtype=torch.int64)}, "bool or float, not torch.int64"),
        ("usual", {"attn_mask": torch.ones(3, 3, 5, 7)}, r"\[3, 3, 5, 7\] does not broadcast"),
        ("usual", {"attn_mask": torch.ones(5, 6)}, r"attn_mask of shape \[5, 6\] .* scores, \[2, 3, 5, 7\]"),
        ("usual", {"attn_mask": torch.ones(5, 7, device="meta")}, "attn_mask is on meta"),
        ("usual", {"value": torch.ones(2, 3, 6, 4)}, r"same length: .* key \[2, 3, 7, 8\], value \[2, 3, 6, 4\]"),
        ("usual", {"key": torch.ones(2, 7, 3, 4).transpose(1, 2)}, r"head dim: query is \[2, 3, 5, 8\]"),
        ("usual", {"scale": "1"}, "scale must be a finite number"),
        ("usual", {"attn_mask": causal_lower_right(5, 6)}, "5 by 6"),
        ("usual", {"dropout_p": 2.0}, "dropout_p must be between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        ours(**dict(zip(("query", "key", "value"), operands(name), strict=True)) | options)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second):
        return self.function(first, second)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("flag", ["is_causal", "enable_gqa"])
def test_export_refuses_a_flag_that_depends_on_a_length(flag, strict):
    module = Calls(lambda query, key: ours(query, key, key, **{flag: query.shape[2] > 1}))
    lengths = {2: torch.export.Dim("queries", min=1, max=64)}, None
    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match=f"{flag} must be a bool"):
        torch.export.export(module, tuple(torch.randn(2, 1, 2, 6, 8)), dynamic_shapes=lengths, strict=strict)


def test_a_compiled_flag_follows_the_length():
    torch.compiler.reset()
    run = torch.compile(lambda q, k: ours(q, k, k, is_causal=q.shape[2] > 2), dynamic=True, backend="aot_eager")
    key = torch.randn(1, 3, 6, 8)
    for query in (key[:, :, :4].clone(), key[:, :, :2].clone()):
        assert_close(run(query, key), theirs(query, key, key, is_causal=query.shape[2] > 2))


def test_export_with_a_batch_that_depends_on_the_data():
    module = Calls(lambda images, real: ours(*[images[real].transpose(1, 2)] * 3))
    images = torch.randn(4, 6, 2, 8)
    program = torch.export.export(module, (images, torch.tensor([True, False, True, True]))).module()
    assert_close(program(images, torch.arange(4) < 2), theirs(*[images[:2].transpose(1, 2)] * 3))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "leading"), [((2, 3), (2, 1, 4)), ((2, 3), (3, 1)), ((2, 3, 2), (2, 1, 2, 1)), ((2, 3, 2), (3, 1, 4))]
)
def test_a_mask_that_broadcasts_over_some_batch_dims_is_not_copied(batch, leading, is_causal):
    shapes = (*batch, 4, 5, 8), (*batch, 2, 7, 8), (*leading, 5, 7)
    query, key, mask = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    with mock.patch.object(_sdpa, "memory_efficient_attention", wraps=_sdpa.memory_efficient_attention) as spy:
        out = ours(query, key, key, mask, is_causal=is_causal, enable_gqa=True)
    expected = theirs(query, key, key, mask + torch.ones(5, 7).tril().log() if is_causal else mask, enable_gqa=True)
    assert_close(*((x, *torch.autograd.grad(x.square().sum(), (query, key, mask))) for x in (out, expected)))
    assert out.is_contiguous()
    if not is_causal:
        assert {call.args[3].untyped_storage().data_ptr() for call in spy.call_args_list} == {mask.data_ptr()}


def test_a_jagged_result_knows_its_longest_sequence():
    x = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 7, 5)], layout=torch.jagged).transpose(1, 2)
    assert ours(x, x, x).transpose(1, 2).to_padded_tensor(0.0).shape == (3, 7, 2, 8)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_context_parallel_is_refused(compiled):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.compiler.reset()
    x, run = torch.randn(1, 2, 8, 8), torch.compile(ours, backend="aot_eager") if compiled else ours
    shard = x[:, :, :4].clone()
    run(shard, shard, shard)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]), pytest.raises(ValueError, match="this rank"):
            run(shard, shard, shard)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(run(x, x, x), theirs(x, x, x))
