"""Sequences stay apart, and memory that belongs to none never reaches a result."""

import copy
import math
import pickle

import pytest
import torch

import attn
from tests.harness import DEVICE, GPU, Case, arguments, check, make_inputs, on_backends, route, run
from tests.harness.case import fill_unused_slots
from tests.harness.catalogue import CACHED, MASKS, PACKED, PAGED

PART_FULL = {"queries": (1, 3), "keys": (7, 131), "heads": 2 if GPU else 1}


@on_backends({"padded": CACHED.but(**PART_FULL), "paged": PAGED.but(**PART_FULL)})
def test_garbage_in_unused_slots_changes_nothing(case, backend):
    inputs = make_inputs(case)
    with_nan = check(case, backend, inputs)
    for garbage in (0, math.inf):
        fill_unused_slots(case, inputs, garbage)
        results = run(case, backend, inputs)
        assert torch.equal(results["out"], with_nan["out"])
        torch.testing.assert_close(results, with_nan)


@pytest.mark.parametrize("page", [-1, 2**31 - 1])
@on_backends(PAGED.but(**PART_FULL))
def test_unused_page_ids_may_be_anything(case, backend, page):
    inputs = make_inputs(case)
    for table, length in zip(inputs.block_tables, case.k_lengths, strict=True):
        table[math.ceil(length / case.page_size) :] = page
    check(case, backend, inputs)


NEIGHBOURS = Case(queries=(19, 45, 23), heads=2 if GPU else 1)


@on_backends({"unmasked": NEIGHBOURS, "causal": NEIGHBOURS.but(right=0, top_left=True)})
def test_nan_stays_inside_its_sequence(case, backend):
    inputs = make_inputs(case)
    expected = check(case, backend, inputs)
    for tensor in (inputs.query, inputs.key, inputs.value, inputs.dout):
        tensor[:, 19:64] = math.nan
    results = run(case, backend, inputs)
    assert results["out"][:, 19:64].isnan().all()
    for answer in (results, expected):
        for name, tensor in answer.items():
            tensor.narrow(2 if name == "lse" else 1, 19, 45).zero_()
    torch.testing.assert_close(results, expected)


@on_backends(
    {
        "some": Case(queries=(1, 0, 1, 1), keys=(6, 9, 0, 4), heads=4, kv_heads=2),
        "first_and_last": Case(queries=(0, 5, 0), keys=(0, 5, 0)),
        "no_query_meets_a_key": Case(queries=(3, 0), keys=(0, 4)),
    }
)
def test_empty_sequences(case, backend):
    check(case, backend)


@on_backends({"batch": Case(batch=0), "queries": Case(queries=0, keys=9), "keys": Case(queries=9, keys=0)})
def test_empty_tensors(case, backend):
    check(case, backend)


@on_backends(PACKED.but(queries=(10, 14), keys=None))
def test_mask_that_disagrees_with_the_tensors(case, backend):
    taken = route(case, backend)

    def attend(keys):
        leaves, keywords = arguments(taken.case, make_inputs(case.but(keys=(10, keys - 10))))
        keywords["attn_bias"] = attn.bias.BlockDiagonalMask.from_seqlens(case.q_lengths, device=DEVICE)
        return attn.memory_efficient_attention(**keywords, op=taken.op), leaves

    for keys in (16, 32):
        with pytest.raises(ValueError, match=rf"(?s)24.*{keys}|{keys}.*24"):
            attend(keys)


def attend_after_a_journey(attn_bias, **keywords):
    arrived = pickle.loads(pickle.dumps(copy.deepcopy(attn_bias).to("cpu"))).to(DEVICE)
    assert type(arrived) is type(attn_bias)
    return attn.memory_efficient_attention(attn_bias=arrived, **keywords)


TRAVELLERS = {name: case for name, case in MASKS.items() if case.ragged or case.right is not None}


@on_backends(TRAVELLERS, interpret=False)
def test_mask_survives_copying_pickling_and_moving(case, backend):
    torch.testing.assert_close(run(case, backend, attend=attend_after_a_journey), run(case, backend))
