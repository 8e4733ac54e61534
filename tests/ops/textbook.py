"""A `Case` as two functions of its differentiable tensors, ours and the oracle's, for any transform to take."""

import math
from unittest import mock

import torch

import attn
from tests.harness import DEVICE, arguments, make_inputs
from tests.harness.call import _combined, in_layout
from tests.harness.catalogue import EVERY_FEATURE, SMALL
from tests.harness.formulas import function_of
from tests.harness.oracle import _Part

SEED = 0x0123_4567_89AB_CDEF
CASES = {
    name: SMALL[name].but(dtype=torch.float64, head_dim=4)
    for name in (
        *("none", "causal", "two_sided_window", "negative_offset", "offset_by_sequence", "padded_on_the_left"),
        *("packed_causal", "gappy_causal", "overlapping_keys", "shared_pages", "pages_of_7", "bias", "sinks"),
        *("dropout", "everything_packed", "everything_paged", "three_dimensions_bias", "five_dimensions"),
        "five_dimensions_expanded",
    )
}
CASES["equal_sequences"] = CASES["everything_packed"].but(queries=(9, 4, 9), keys=(12, 0, 12), value_dim=3)
CASES["several_tiles"] = CASES["causal"].but(queries=300, bias="k", p=0.1, **EVERY_FEATURE)
CASES["rule"] = CASES["causal"].but(queries=300, heads=1, rule="(j > i - 20) & (i % 5 != 0) & (i < 256)", sinks=True)
CASES["blocks"] = CASES["everything_packed"].but(blocks="bhqk", block_size=(16, 24), rule="j != prefix[b]")
# It is NaN at the hidden scores.
SCORE_MOD = "(s * gain[h] + table[h, j - i]).tanh() * (i - j + 1.0).sqrt() * temperature"
CASES["score_mod"] = CASES["packed_causal"].but(heads=2, score_mod=SCORE_MOD, bias="k", softcap=3.0)


class Pair:
    def __init__(self, case, op=None):
        self.case, self.op, self.inputs = case, op, make_inputs(case)
        self._keywords = arguments(case.but(gradients=()), self.inputs)[1]
        self.names, self.tensors = zip(*self.inputs.differentiable.items(), strict=True)

    def like(self, tensors, seed):
        generator = torch.Generator(DEVICE).manual_seed(seed)
        return tuple(torch.randn(each.shape, generator=generator, device=DEVICE).to(each.dtype) for each in tensors)

    def keywords(self, *tensors):
        case, given = self.case, dict(zip(self.names, tensors, strict=True))
        keywords = self._keywords
        operands = {name: in_layout(case, given[name]) for name in ("query", "key", "value")}
        operands = {name: tensor.expand(keywords[name].shape) for name, tensor in operands.items()}
        bias = _combined(case, self.inputs, given["bias"]) if "bias" in given else keywords["attn_bias"]
        if case.score_mod is not None:
            operands["score_mod"] = function_of(case.score_mod, "s, b, h, i, j", self.inputs.captured | given)
        return keywords | operands | {"attn_bias": bias, "sinks": given.get("sinks")}

    def ours(self, *tensors):
        """The output, and the LSE with 0 for -inf."""
        with mock.patch("attn.api.attention.draw_seed", lambda device: torch.tensor([SEED], device=device)):
            out, lse = attn.memory_efficient_attention(**self.keywords(*tensors), return_lse=True, op=self.op)
        lse = lse.flatten(1, -2)
        return out.reshape(self.inputs.dout.shape), lse.masked_fill(lse == -math.inf, 0)

    def parts(self, *tensors):
        leaves = {name: tensor.double() for name, tensor in zip(self.names, tensors, strict=True)}
        for sequence in self.case.sequences:
            part = _Part(self.case, self.inputs, sequence, torch.arange(self.case.heads, device=DEVICE))
            part.attend(leaves, torch.float64, SEED)
            yield sequence, part

    def exact(self, *tensors):
        parts = [part for _, part in self.parts(*tensors)]
        out = torch.cat([part.out for part in parts], 2 if self.case.packed else 0).transpose(1, 2)
        lse = torch.cat([part.lse for part in parts], 2 if self.case.packed else 0)
        return out, lse.masked_fill(lse == -math.inf, 0)


def assert_near(actual, expected, dtype=torch.float64):
    """Within a few roundings to `dtype` of the largest element."""
    for ours, exact in zip(actual, expected, strict=True):
        tolerance = {torch.float64: 1e-10, torch.float32: 2e-5}.get(dtype, 3 * torch.finfo(dtype).eps)
        largest = exact.detach().abs().max().clamp(min=1).item()
        torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=tolerance * largest)
