"""Strides, broadcasts, head counts and sizes that break addressing."""

import dataclasses

import pytest
import torch

from tests.harness import GPU, Case, assert_accurate, check, make_inputs, on_backends, route, run
from tests.harness.call import restrided
from tests.harness.catalogue import CAUSAL, PAGED, SMALL
from tests.harness.far import far_apart, takes_gigabytes

SHORT = CAUSAL.but(queries=40, batch=2)


UNALIGNED = Case(dtype=torch.float16, strides="unaligned", bias="bhqk")


@on_backends(
    {name: SHORT.but(strides=name) for name in ("fused", "transposed", "every_other")} | {"unaligned": UNALIGNED}
)
def test_strided_inputs(case, backend):
    check(case, backend)


@pytest.mark.hopper
def test_unaligned_bias_beside_aligned_inputs():
    """The one backend that refuses unaligned inputs does take such a bias."""
    case = Case(keys=72, bias="bhqk")
    inputs = make_inputs(case)
    inputs.bias = restrided(inputs.bias, "unaligned")
    check(case, "cuda_tiled", inputs)


@pytest.mark.parametrize("kind", ["of_a_sum", "transposed"])
@on_backends(SHORT)
def test_strided_output_gradient(case, backend, kind):
    inputs = make_inputs(case)
    if kind == "of_a_sum":
        inputs.dout = inputs.dout.new_ones(()).expand(inputs.dout.shape)
    else:
        inputs.dout = inputs.dout.transpose(1, 3).contiguous().transpose(1, 3)
    check(case, backend, inputs)


BROADCAST = Case(queries=33, batch=3)


@on_backends(
    {
        "width_77": Case(keys=77, bias="bhqk"),
        "over_batch": BROADCAST.but(bias="hqk"),
        "over_heads_and_queries": BROADCAST.but(bias="bk"),
        "bool": BROADCAST.but(keep="bhqk"),
        "bool_over_heads_and_queries": BROADCAST.but(keep="bk"),
    }
)
def test_bias_shapes(case, backend):
    check(case, backend)


BY_GROUP = {"heads": 4, "layout": "BMGHK", "queries": 9, "keys": 12}


@on_backends(
    {
        "batched": SMALL["alibi"].but(batch=2, **BY_GROUP),
        "packed": SMALL["everything_packed"].but(queries=(3, 9), keys=(5, 12)),
        "decoding": SMALL["everything_paged"].but(queries=(1, 2), keys=(20, 12), gradients=()),
    }
)
def test_each_sequence_may_have_slopes_of_its_own(case, backend):
    inputs = make_inputs(case)
    table = inputs.slopes.new_zeros(2, 16)[:, : case.heads]  # a stride of 16 compiles like one of 0
    inputs.slopes = table.copy_(torch.stack([inputs.slopes, inputs.slopes.flip(0)]))
    check(case, backend, inputs)


@on_backends(SMALL["sinks"].but(**BY_GROUP))
def test_each_group_has_sinks_of_its_own(case, backend):
    check(case, backend)


@on_backends({name: Case(keys=77, bias="bhqk", gradients=(name,)) for name in ("bias", "value")})
def test_only_one_input_needs_a_gradient(case, backend):
    check(case, backend)


@on_backends(
    {
        "28_on_4_decoding": Case(queries=1, keys=70, heads=28 if GPU else 14, kv_heads=4 if GPU else 2, right=0),
        "28_on_4": Case(queries=65, keys=70, heads=28 if GPU else 7, kv_heads=4 if GPU else 1, right=0),
        "16_on_1_decoding": Case(queries=1, keys=70, heads=16, kv_heads=1, right=0),
        "expanded_with_bias": Case(queries=65, heads=4, kv_heads=2, layout="expanded", bias="bhqk"),
        "expanded_with_bias_decoding": Case(queries=1, keys=65, heads=4, kv_heads=2, layout="expanded", bias="bhqk"),
    }
)
def test_shared_kv_heads(case, backend):
    check(case, backend)


@pytest.mark.gpu
@on_backends(
    {
        f"{batch}x{heads}": Case(queries=4, batch=batch, heads=heads, head_dim=16)
        for batch, heads in [(70000, 1), (1, 70000), (9000, 8)]
    },
    interpret=False,
)
def test_more_batches_and_heads_than_a_grid_dimension_holds(case, backend):
    check(case, backend)


@on_backends({"training": SHORT.but(batch=1), "inference": SHORT.but(batch=1, gradients=())})
def test_same_shape_again_with_other_particulars(case, backend):
    for changes in ({}, {"strides": "fused"}, {"strides": "every_other"}, {"dtype": torch.float16}, {"scale": 0.3}, {}):
        if route(case.but(**changes), backend):
            check(case.but(**changes), backend)


@on_backends(SHORT.but(batch=1, gradients=()))
def test_same_strides_again_at_an_unaligned_address(case, backend):
    inputs = make_inputs(case)
    check(case, backend, inputs)
    inputs.key = inputs.key.new_empty(inputs.key.numel() + 1)[1:].view_as(inputs.key).copy_(inputs.key)
    if backend == "cuda_tiled":
        with pytest.raises(ValueError, match="16 bytes"):
            run(case, backend, inputs)
    else:
        check(case, backend, inputs)


FAR = {"batch": SHORT.but(batch=3), "row": SHORT.but(batch=1), "page": PAGED}


@takes_gigabytes
@on_backends(FAR if GPU else {name: case.but(heads=1) for name, case in FAR.items()})
def test_inputs_past_2_to_the_31_elements(case, backend):
    inputs = make_inputs(case)
    tensors = inputs.query, inputs.key, inputs.value, inputs.dout
    inputs.query, inputs.key, inputs.value, inputs.dout = far_apart(tensors, 0 if case.batch > 1 else 1)
    check(case, backend, inputs)


@takes_gigabytes
@pytest.mark.skipif(GPU, reason="a whole bias of that size is tested instead")
@on_backends({"rows": Case(queries=3, heads=1, bias="bhqk"), "columns": Case(keys=3, heads=1, bias="bhqk")})
def test_bias_strides_past_2_to_the_31_elements(case, backend):
    inputs = make_inputs(case)
    (inputs.bias,) = far_apart([inputs.bias], 2 if case.keys is None else 3)
    check(case, backend, inputs)


@pytest.mark.gpu
@takes_gigabytes
@on_backends(Case(queries=4096, keys=8), interpret=False)
def test_results_and_scratch_past_2_to_the_31_elements(case, backend):
    """`case` is each element of a batch whose inputs take no more memory than its own."""
    whole, inputs = case.but(batch=4100), make_inputs(case)
    tensors = {
        name: getattr(inputs, name).expand(whole.batch, -1, -1, -1) for name in ("query", "key", "value", "dout")
    }
    results = run(whole, backend, dataclasses.replace(inputs, **tensors))
    for batch in (slice(0, 1), slice(-1, None)):
        assert_accurate({name: result[batch] for name, result in results.items()}, case, inputs, label=backend)


@pytest.mark.gpu
@takes_gigabytes
@on_backends(Case(queries=64, keys=47000, heads=1, bias="bhqk"), interpret=False)
def test_bias_past_2_to_the_31_elements(case, backend):
    """`case` is the last rows of a square call, whose other rows send no gradient."""
    square = case.but(queries=case.keys)
    if not route(square, backend):
        pytest.skip(f"{backend} takes few queries only")
    last_rows = make_inputs(case)

    def after_zeros(tensor, dimension):
        shape = list(tensor.shape)
        shape[dimension] = square.queries
        whole = tensor.new_zeros(shape)
        whole.narrow(dimension, -case.queries, case.queries).copy_(tensor)
        return whole

    whole = {
        name: after_zeros(getattr(last_rows, name), axis) for name, axis in (("query", 1), ("dout", 1), ("bias", 2))
    }
    results = run(square, backend, dataclasses.replace(last_rows, **whole))
    for name, dimension in (("out", 1), ("dquery", 1), ("lse", 2), ("dbias", 2)):
        if name in results:
            results[name] = results[name].narrow(dimension, -case.queries, case.queries)
    assert_accurate(results, case, last_rows, label=backend)
