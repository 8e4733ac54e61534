"""Both strategies on real processes."""

import dataclasses
import functools
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import attn
from attn.bias import LowerTriangularMask
from attn.core.prepared import CACHE
from attn.distributed import context_parallel_attention, gather_sequence, shard_positions, shard_sequence
from attn.ops import preparing
from attn.ops.preparing import Prepared
from tests.distributed.cases import BASE, CASES, ON_EVERY_SIZE, check_on_ranks

pytestmark = pytest.mark.xdist_group("ranks")
strategies = pytest.mark.parametrize("strategy", ["ring", "ulysses"])
CAUSAL = LowerTriangularMask()


def random_qkv(length=21, heads=4, width=8):
    torch.manual_seed(0)
    return [torch.randn(2, length, heads, width, requires_grad=True) for _ in range(3)]


@strategies
@pytest.mark.parametrize(("name", "size"), [*product(CASES, [3]), *product(ON_EVERY_SIZE, [2, 4])])
def test_results_and_gradients_match_one_device(ranks, name, size, strategy):
    ranks.run(size, check_on_ranks, CASES[name], strategy)


@strategies
@pytest.mark.parametrize("name", ["full", "causal-window", "everything", "more-keys"])
def test_contiguous_shards(ranks, name, strategy):
    ranks.run(3, check_on_ranks, CASES[name], strategy, "contiguous")


@strategies
def test_a_group_of_one(ranks, strategy):
    ranks.run(1, check_on_ranks, CASES["everything"], strategy)


def test_a_ring_needs_no_heads(ranks):
    ranks.run(3, check_on_ranks, BASE.but(right=0, heads=1, layout="BMK", bias="qk", sinks=True), "ring")


@strategies
@pytest.mark.parametrize("length", [None, (11, 50)])
def test_without_the_check(ranks, strategy, length):
    ranks.run(3, partial(check_on_ranks, check=False, length=length), CASES["more-keys"], strategy)


def _matches_the_plain_call(group, attend, tolerance=1e-5):
    whole = random_qkv()
    expected = attn.memory_efficient_attention(*whole, CAUSAL)
    shards = [shard_sequence(x.detach(), group=group).requires_grad_() for x in whole]
    out = gather_sequence(attend(*shards, CAUSAL, group=group), group=group).float()
    gradients = [gather_sequence(x, group=group) for x in torch.autograd.grad(out.square().sum(), shards)]
    wanted = [expected, *torch.autograd.grad(expected.square().sum(), whole)]
    torch.testing.assert_close([out, *gradients], wanted, atol=tolerance, rtol=tolerance)


def _within_pytorch(group, strategy):
    attend = partial(context_parallel_attention, strategy=strategy)
    _matches_the_plain_call(group, partial(checkpoint, attend, use_reentrant=False))
    _matches_the_plain_call(
        group, torch.compile(lambda q, *rest, group: attend(q * 1, *rest, group=group), backend="eager")
    )
    _matches_the_plain_call(group, torch.autocast("cpu", torch.float16)(attend), tolerance=0.02)
    with torch.inference_mode():
        assert not attend(*(shard_sequence(x, group=group) for x in random_qkv()), group=group).requires_grad


@strategies
def test_under_checkpointing_compilation_autocast_and_inference(ranks, strategy):
    ranks.run(2, _within_pytorch, strategy)


def _on_a_mesh(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))
    for group in (mesh["cp"], mesh["dp"], None):
        _matches_the_plain_call(group, context_parallel_attention)
    with pytest.raises(ValueError, match="one dimension of a mesh"):
        shard_positions(8, group=mesh)


def test_a_mesh_dimension_or_the_default_group(ranks):
    ranks.run(4, _on_a_mesh)


def _deal_and_collect(group, layout):
    for length in (0, 2, 12, 17):
        whole = torch.arange(3 * length).view(3, length)
        shard = shard_sequence(whole, -1, group=group, layout=layout)
        assert torch.equal(shard[0], shard_positions(length, group=group, layout=layout))
        assert torch.equal(gather_sequence(shard, -1, group=group, layout=layout), whole)
    return shard_positions(13, group=group, layout=layout).tolist()


def test_helpers_deal_out_and_collect_a_sequence(ranks):
    assert ranks.run(3, _deal_and_collect, "zigzag") == [[0, 1, 10, 11, 12], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert ranks.run(3, _deal_and_collect, "contiguous") == [[0, 1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]


def _second_derivatives(group, kv_heads):
    query, key, value = random_qkv()
    whole = query, key[:, :, :kv_heads], value[:, :, :kv_heads]
    shards = [shard_sequence(x.detach(), group=group).requires_grad_() for x in whole]

    def of_a_gradient_penalty(attention, inputs):
        gradients = torch.autograd.grad(attention(*inputs, CAUSAL).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), inputs)

    found = of_a_gradient_penalty(partial(context_parallel_attention, group=group, strategy="ulysses"), shards)
    expected = of_a_gradient_penalty(attn.memory_efficient_attention, whole)
    torch.testing.assert_close([gather_sequence(x, group=group) for x in found], list(expected), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_ulysses_has_second_derivatives(ranks, kv_heads):
    ranks.run(3, _second_derivatives, kv_heads)


def _spared(group, strategy):
    shards = [shard_sequence(x, group=group) for x in random_qkv()]
    spared, run = {"forward": [], "backward": []}, Prepared.run
    keys = {}

    def keeping_its_key(prepare):
        def prepared_for(key, *arguments):
            keys[prepared := prepare(key, *arguments)] = key
            return prepared

        return prepared_for

    def noting(prepared, *arguments):
        for direction, _ in prepared.launches:
            spared[direction].append(keys[prepared].spare_sms)
        return run(prepared, *arguments)

    with (
        mock.patch.dict(CACHE, clear=True),
        mock.patch.object(preparing, "prepare_forward", keeping_its_key(preparing.prepare_forward)),
        mock.patch.object(preparing, "prepare_backward", keeping_its_key(preparing.prepare_backward)),
        mock.patch.object(Prepared, "run", noting),
    ):
        context_parallel_attention(*shards, CAUSAL, group=group, strategy=strategy, spare_sms=6).sum().backward()
    return spared


def test_spare_sms_reach_every_kernel_that_runs_beside_a_transfer(ranks):
    for spared in ranks.run(3, _spared, "ring"):
        assert spared == {"forward": [6, 6, 6, 6, 0], "backward": [6] * 5}
    assert ranks.run(2, _spared, "ulysses") == [{"forward": [6], "backward": [6]}] * 2


class Footprint(TorchDispatchMode):
    """The bytes of the tensors made in the block that are still alive. The profiler misses what Gloo's threads free."""

    def __init__(self):
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            self.storages[StorageWeakRef(storage)] = storage.nbytes()
        self.storages = {storage: size for storage, size in self.storages.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.storages.values()))
        return result


def _memory(group, strategy):
    """The bytes kept for the backward pass and the peak of everything, each in units of one whole [1, L, H, K]."""
    length, heads, width = 48, 12, 64
    rows, kept, run = len(shard_positions(length, group=group)), {}, Prepared.run

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def without_workspace(prepared, *arguments):
        """The reference backend's bound is a constant, far above shards as small as these."""
        return run(dataclasses.replace(prepared, launch=functools.partial(_unwatched, prepared.launch)), *arguments)

    with Footprint() as footprint, mock.patch.object(Prepared, "run", without_workspace):
        shards = [torch.randn(1, rows, heads, width, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = context_parallel_attention(*shards, CAUSAL, group=group, strategy=strategy)
        out.backward(torch.ones_like(out))
    return [count / (4 * length * heads * width) for count in (sum(kept.values()), footprint.peak)]


def _unwatched(function, *args):
    with _disable_current_modes():
        function(*args)


@strategies
def test_memory_falls_as_one_over_ranks(ranks, strategy):
    for size in (2, 3, 4):
        kept, peak = map(max, zip(*ranks.run(size, _memory, strategy), strict=True))
        assert kept == pytest.approx((4 + 1 / 64) / size)  # Q, K, V, the output and the LSE
        assert 8 / size < peak < 18 / size  # inputs, output and gradients alone make 8
