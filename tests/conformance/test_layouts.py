"""Strides, broadcasts, head counts and sizes that break addressing."""

import dataclasses

import pytest
import torch

from tests.harness import GPU, Case, assert_accurate, check, make_inputs, on_backends, route, run
from tests.harness.catalogue import CAUSAL, PAGED

SHORT = CAUSAL.but(queries=40, batch=2)


@on_backends(
    {
        **{strides: SHORT.but(strides=strides) for strides in ("fused", "transposed", "every_other")},
        "unaligned": Case(dtype=torch.float16, strides="unaligned", bias="bhqk"),
    }
)
def test_strided_inputs(case, backend):
    check(case, backend)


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


@on_backends(SHORT.but(batch=1))
def test_same_shape_again_with_other_particulars(case, backend):
    for changes in ({}, {"strides": "fused"}, {"strides": "every_other"}, {"dtype": torch.float16}, {"scale": 0.3}, {}):
        if route(case.but(**changes), backend):
            check(case.but(**changes), backend)


def takes_gigabytes(test):
    """Runs `test` on a GPU with room for it, and never beside another of its kind."""
    small = GPU and torch.cuda.get_device_properties(0).total_memory < 24 << 30
    test = pytest.mark.skipif(small, reason="needs 24 GiB of GPU memory")(test)
    return pytest.mark.gpu(pytest.mark.xdist_group("gigabytes")(test))


@takes_gigabytes
@on_backends({"batch": SHORT.but(batch=3), "row": SHORT.but(batch=1), "page": PAGED}, interpret=False)
def test_keys_past_2_to_the_31_elements(case, backend):
    inputs = make_inputs(case)
    batch, slots, heads, width = inputs.key.shape
    slot = 2 * heads * width  # K beside V
    far = 2**30 if batch > 1 else 5 * 2**29 // slots // slot * slot
    strides = (far, slot, width, 1) if batch > 1 else (slots * far, far, width, 1)
    memory = inputs.key.new_empty(far * ((batch if batch > 1 else slots) - 1) + slots * slot)
    inputs.key = memory.as_strided(inputs.key.shape, strides).copy_(inputs.key)
    inputs.value = memory.as_strided(inputs.key.shape, strides, slot // 2).copy_(inputs.value)
    check(case, backend, inputs)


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
