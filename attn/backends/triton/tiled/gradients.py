"""The backward pass: one kernel for each gradient, each computing the probabilities afresh.

That takes seven matrix products where a fused kernel takes five. In return every element of a gradient has one
program that sums it in a fixed order, so results repeat bit for bit and dQ needs no float32 copy.
"""

from attn.backends.triton.common.arguments import call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.tiled.dbias import compute_dbias
from attn.backends.triton.tiled.dkv import compute_dkv
from attn.backends.triton.tiled.dq import compute_dq
from attn.backends.triton.tiled.dscores import backward_params
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem


def compute_gradients(
    problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients
) -> None:
    call = call_of(problem)
    backward = backward_params(saved, output_gradients)
    compute_dq(problem, call, backward, saved, output_gradients, gradients)  # first, since it fills `backward.pairs`
    compute_dkv(problem, call, backward, gradients.dk, gradients.dv)
    if gradients.dbias is not None:
        compute_dbias(problem, call, backward, gradients.dbias)
    mark_bad_rows(problem, call, view_of(gradients.dq), None)
