"""Biases in transit: copied, moved, pickled and saved."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from attn import bias
from attn.bias._lower import lower
from tests.bias.masks import BUILDERS, CPU, sample

# `torch.save(stored_biases(), STORED)` by the first release. Never regenerate it: users have such files too.
STORED = Path(__file__).with_name("biases-0.1.pt")


def stored_biases():
    biases = {cls.__name__: sample(cls).mask for cls in BUILDERS}
    terms = bias.ALiBi(torch.tensor([0.5])) + torch.arange(10.0)
    return {**biases, "combined": (biases["BlockDiagonalCausalMask"] + terms) & (torch.arange(10) != 1)}


def saved_and_loaded(value):
    stored = io.BytesIO()
    torch.save(value, stored)
    stored.seek(0)
    return torch.load(stored, weights_only=True)


@pytest.mark.parametrize(
    "carry",
    [copy.copy, copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask)), saved_and_loaded, lambda m: m.to("cpu")],
    ids=["copy", "deepcopy", "pickle", "torch.save", "to"],
)
def test_same_class_and_same_mask(carry):
    for cls in BUILDERS:
        built = sample(cls)
        carried = carry(built.mask)
        assert type(carried) is cls
        assert torch.equal(carried.materialize(built.shape), built.seen.float().log()), cls


def test_biases_stored_by_the_first_release_still_load():
    loaded, fresh = torch.load(STORED, weights_only=True), stored_biases()
    shapes = {cls.__name__: sample(cls).shape for cls in BUILDERS} | {"combined": (6, 10)}
    assert len(loaded) == 22
    for name, mask in loaded.items():
        assert type(mask) is type(fresh[name])
        assert torch.equal(mask.materialize(shapes[name]), fresh[name].materialize(shapes[name])), name
    with pytest.raises(ValueError, match="covers 6 rows of query"):
        lower(loaded["BlockDiagonalMask"], 1, 5, 10, CPU)


def test_pickles_name_no_private_module():
    assert b"attn.bias._" not in pickle.dumps(stored_biases())


def test_to_moves_every_tensor_and_leaves_the_original():
    for name, mask in stored_biases().items():
        assert all(tensor.is_meta for tensor in pytree.tree_leaves(mask.to("meta"))), name
        assert all(tensor.is_cpu for tensor in pytree.tree_leaves(mask)), name


@pytest.mark.parametrize("destination", [torch.float64, torch.ones(1).double()], ids=["dtype", "tensor"])
def test_to_a_dtype_casts_the_floats_alone(destination):
    for name, mask in stored_biases().items():
        for before, after in zip(*map(pytree.tree_leaves, (mask, mask.to(destination))), strict=True):
            assert after.dtype == (torch.float64 if before.is_floating_point() else before.dtype), name
    with pytest.raises(ValueError, match=r"device or a float dtype, got torch\.bool"):
        bias.ALiBi(torch.ones(2)).to(torch.bool)


def test_shared_seqinfo_stays_shared():
    mask = bias.BlockDiagonalMask.from_seqlens([1, 2])
    for carried in (mask.to("meta"), copy.deepcopy(mask), pytree.tree_map(torch.clone, mask)):
        assert carried.q_seqinfo is carried.k_seqinfo is not mask.q_seqinfo


def test_a_deep_copy_has_tables_of_its_own():
    mask = bias.BlockDiagonalMask.from_seqlens([1, 2], device=CPU)
    lower(mask, 1, 3, 3, CPU)
    twin = copy.deepcopy(mask)
    twin.q_seqinfo.from_seqlens_inplace([2, 1])
    assert lower(twin, 1, 3, 3, CPU).k_starts[1:].tolist() == [2, 3]
    assert lower(mask, 1, 3, 3, CPU).k_starts[1:].tolist() == [1, 3]


def test_stale_lists_are_not_trusted_after_a_round_trip():
    mask = bias.BlockDiagonalMask.from_seqlens([1, 2], device=CPU)
    mask.q_seqinfo.seqstart[2] = 5
    assert lower(pickle.loads(pickle.dumps(mask)), 1, 5, 5, CPU).k_starts[1:].tolist() == [1, 5]
