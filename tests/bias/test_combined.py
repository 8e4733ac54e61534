"""ALiBi, and biases combined with `+` and `&`."""

import math

import pytest
import torch

from attn import bias
from attn.bias._lower import is_paged, lower
from tests.bias.masks import CPU, ints

INF = math.inf


def test_either_order_gives_the_same_parts():
    mask, slopes, added, kept = bias.LowerTriangularMask(), torch.rand(2), torch.randn(3, 4), torch.rand(4) > 0.3
    alibi = bias.ALiBi(slopes)
    distance = (torch.arange(3)[:, None] - torch.arange(4)).abs()
    expected = (mask.materialize((1, 2, 3, 4)) + added - slopes[:, None, None] * distance).masked_fill(~kept, -INF)
    for combined in ((mask + alibi + added) & kept, kept & (added + (alibi + mask)), (alibi & kept) + (added + mask)):
        assert isinstance(combined, bias.AttentionBias) and not isinstance(combined, bias.LowerTriangularMask)
        spec = lower(combined, 1, 3, 4, CPU)
        assert spec.bias is added and spec.keep is kept and spec.slopes is slopes
        assert (spec.right, spec.bottom_right) == (0, False)
        torch.testing.assert_close(combined.materialize((1, 2, 3, 4)), expected)


def test_like_terms_are_joined_at_each_call():
    first, second, alibi = torch.zeros(2, 1), torch.zeros(2, requires_grad=True), bias.ALiBi(torch.ones(1))
    combined = bias.LowerTriangularMask().add_bias(first) + second + alibi + alibi
    combined = combined & torch.tensor([True, False]) & torch.tensor([[False], [True]])
    first += 3
    dense = combined.materialize((2, 2))
    assert dense.tolist() == [[-torch.inf, -torch.inf], [3 - 2, -torch.inf]]
    assert torch.autograd.grad(dense[1, 0], second)[0].tolist() == [1, 0]


def test_alibi_alone_measures_from_the_bottom_right():
    assert bias.ALiBi(torch.tensor([2.0])).materialize((2, 3)).tolist() == [[-2, 0, -2], [-4, -2, 0]]


def test_slopes_follow_heads_across_groups_and_sequences():
    slopes = torch.arange(1.0, 13.0).view(2, 6)
    batched = bias.ALiBi(slopes).materialize((2, 2, 3, 1, 2))
    assert torch.equal(-batched[..., 0, 0].flatten(1), slopes)
    packed = (bias.BlockDiagonalMask.from_seqlens([1, 1], [2, 2]) + bias.ALiBi(slopes)).materialize((1, 2, 3, 2, 4))
    assert torch.equal(-packed[0, ..., [0, 1], [0, 2]].flatten(0, 1).T, slopes)


def test_under_a_paged_mask_terms_go_by_position():
    by_position = torch.tensor([10.0, 20.0, 30.0], requires_grad=True)
    combined = bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1], [3], ints([1, 0]), 2) + by_position
    assert is_paged(combined)
    dense = combined.materialize((1, 4))
    assert dense.tolist() == [[30, -INF, 10, 20]]
    assert torch.autograd.grad(dense.logsumexp(-1), by_position)[0].isfinite().all()


def test_a_users_subclass_is_a_term():
    class Ramp(bias.AttentionBias):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            return torch.arange(shape[-1], dtype=dtype, device=device).expand(shape)

    combined = Ramp() + bias.LowerTriangularMask()
    assert combined.materialize((2, 2)).tolist() == [[0, -INF], [0, 1]]
    spec = lower(combined, 1, 2, 2, CPU)
    assert (spec.right, spec.bias.tolist()) == (0, [[0, 1], [0, 1]])


def test_a_bias_may_be_an_argument_of_gradcheck():
    def attend(scores, mask):
        return (mask + scores).materialize(scores.shape, scores.dtype).softmax(-1)

    scores = torch.randn(2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(attend, (scores, bias.LowerTriangularMask()))


@pytest.mark.parametrize(
    ("combine", "error", "message"),
    [
        (lambda mask: mask + torch.ones(1, dtype=torch.bool), ValueError, "use & for a bool tensor"),
        (lambda mask: torch.ones(1) & mask, ValueError, r"use \+ for a float tensor"),
        (lambda mask: (mask + torch.ones(1)) + mask, ValueError, "cannot combine two masks"),
        (lambda mask: mask & bias.SequenceMask(causal=True), ValueError, "cannot combine two masks"),
        (lambda mask: lower(mask + torch.ones(2) + torch.ones(3), 1, 2, 2, CPU), ValueError, "do not combine"),
        (lambda mask: (mask + torch.ones(3)).materialize((2, 2)), ValueError, "does not broadcast"),
        (lambda mask: bias.ALiBi(torch.ones(3)).materialize((1, 2, 2, 2)), ValueError, "the 3 heads"),
        (lambda mask: bias.ALiBi(torch.ones(3, 2)).materialize((1, 2, 2, 2)), ValueError, "for 3 sequences"),
        (lambda mask: bias.ALiBi(torch.ones(1, 1, 1)), ValueError, r"got torch.float32 \[1, 1, 1\]"),
        (lambda mask: bias.ALiBi([0.5]), ValueError, "got list"),
        (lambda mask: mask + 1.0, TypeError, "unsupported operand"),
        (lambda mask: torch.ones(1) * mask, TypeError, "unsupported operand"),
    ],
)
def test_bad_combinations(combine, error, message):
    with pytest.raises(error, match=message):
        combine(bias.LowerTriangularMask())
