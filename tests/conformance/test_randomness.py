"""Dropout draws the same mask wherever it must and a new one wherever it should; nothing else varies."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn
from tests.harness import DEVICE, GPU, Case, arguments, check, make_inputs, on_backends, route, run
from tests.harness.catalogue import CAUSAL, GROUPED
from tests.harness.oracle import dropout_keeps

DROPPING = CAUSAL.but(p=0.3)


def reveal_weights(inputs):
    """Makes V one-hot, so that feature j of the output is the weight of key j, modulo the head dim."""
    _, keys, _, width = inputs.value.shape
    inputs.value.copy_(torch.eye(width, device=DEVICE)[torch.arange(keys, device=DEVICE) % width, None])


@on_backends(DROPPING.but(queries=128, head_dim=128))
def test_both_passes_use_the_documented_mask(case, backend):
    inputs = make_inputs(case)
    reveal_weights(inputs)
    results = check(case, backend, inputs)
    keeps = dropout_keeps(results.dropout_seed, case.p, range(case.heads), range(128), range(128))
    assert torch.equal(results["out"][0].transpose(0, 1).cpu() != 0, keeps.tril())


@on_backends(DROPPING.but(queries=65536, left=63, top_left=False, p=0.1), interpret=False)
def test_mask_is_still_right_past_2_to_the_32_scores(case, backend):
    inputs = make_inputs(case)
    reveal_weights(inputs)
    results = run(case, backend, inputs)
    last = range(65536 - 64, 65536)
    kept = (results["out"][0, -64:].transpose(0, 1).cpu() != 0).tril()
    assert torch.equal(kept, dropout_keeps(results.dropout_seed, case.p, range(case.heads), last, last).tril())
    assert not torch.equal(kept[0], kept[1])


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@on_backends(DROPPING.but(queries=40))
def test_checkpointing_replays_the_mask(case, backend, reentrant):
    def checkpointed(query, key, value, **keywords):
        attend = functools.partial(attn.memory_efficient_attention, **keywords)
        return checkpoint(attend, query, key, value, use_reentrant=reentrant)

    torch.testing.assert_close(run(case, backend, attend=checkpointed), run(case, backend))


@on_backends(DROPPING.but(queries=20, gradients=()))
def test_each_call_draws_a_mask_that_manual_seed_repeats(case, backend):
    _, keywords = arguments(case, make_inputs(case))
    torch.manual_seed(1)
    first, second = (attn.memory_efficient_attention(**keywords, op=backend) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(attn.memory_efficient_attention(**keywords, op=backend), first)
    assert not torch.equal(second, first)


@on_backends(CAUSAL.but(queries=20))
def test_no_dropout_draws_no_random_number(case, backend):
    def state():
        return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if GPU else [])])

    torch.manual_seed(case.seed)
    untouched = state()
    run(case, backend)
    assert torch.equal(state(), untouched)


@pytest.mark.gpu
@on_backends(DROPPING.but(gradients=()), interpret=False)
def test_graph_replays_draw_new_masks(case, backend):
    _, keywords = arguments(case, make_inputs(case))
    attn.memory_efficient_attention(**keywords, op=backend)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attn.memory_efficient_attention(**keywords, op=backend)
    torch.cuda.synchronize()  # torch writes the old seed on the capturing stream, which a replay does not wait for

    def replay():
        graph.replay()
        return out.clone()

    torch.manual_seed(1)
    first, second = replay(), replay()
    torch.manual_seed(1)
    assert torch.equal(replay(), first)
    assert not torch.equal(second, first)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


REPEATED = {
    "grouped_heads": GROUPED.but(queries=2048 if GPU else 40),
    "broadcast_bias": Case(queries=513 if GPU else 20, batch=2, bias="hqk"),
    "overlapping_keys": Case(queries=(300, 200, 260) if GPU else (9, 20), cache="overlapping", right=0),
}


@pytest.mark.usefixtures("deterministic")
@on_backends(REPEATED)
def test_deterministic_runs_repeat_bit_for_bit(case, backend):
    if not route(case, backend):
        pytest.skip(f"{backend} refuses to be deterministic")
    inputs = make_inputs(case)
    first = run(case, backend, inputs)
    for _ in range(9 if GPU else 1):
        torch.testing.assert_close(run(case, backend, inputs), first, atol=0, rtol=0)


DECODING = Case(queries=1, keys=5000, heads=1, gradients=())


@on_backends({"alone": DECODING, "batched": DECODING.but(batch=64 if GPU else 4)}, interpret=False)
def test_decoding_is_right_alone_and_in_a_batch(case, backend):
    check(case, backend)


@on_backends(Case(queries=3, keys=(0,), p=0.5))
def test_dropout_with_no_keys(case, backend):
    assert not check(case, backend)["out"].any()
