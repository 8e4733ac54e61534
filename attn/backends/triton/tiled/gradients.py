"""The backward pass: one kernel for each gradient, each computing the probabilities afresh.

That takes seven matrix products where a fused kernel takes five. In return every element of a gradient has one
program that sums it in a fixed order, so results repeat bit for bit and dQ needs no float32 copy.
"""

from attn.backends.triton.common.arguments import call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.tiled.dbias import compute_dbias
from attn.backends.triton.tiled.dkv import compute_dkv
from attn.backends.triton.tiled.dq import compute_dq
from attn.backends.triton.tiled.dscores import backflow_of
from attn.core.problem import Gradients, Outputs, Problem, Upstream


def compute_gradients(problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> None:
    call = call_of(problem)
    backflow = backflow_of(saved, upstream)
    compute_dq(problem, call, backflow, saved, upstream, gradients)  # first, since it fills `backflow.pairs`
    compute_dkv(problem, call, backflow, gradients.dk, gradients.dv)
    if gradients.dbias is not None:
        compute_dbias(problem, call, backflow, gradients.dbias)
    mark_bad_rows(problem, call, view_of(gradients.dq), None)
