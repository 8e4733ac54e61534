"""Launches the passes over query rows that come before and after a backward kernel."""

from collections.abc import Callable

from attn.backends.cuda import launch, params
from attn.backends.cuda.variants import Variant
from attn.core.arithmetic import ceil_div
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem

_THREADS, _ROWS = 128, 64


def launcher(
    variant: Variant,
    problem: Problem,
    saved: Outputs,
    output_gradients: OutputGradients,
    gradients: Gradients,
    **own_fields: object,
) -> Callable[[str], None]:
    """It takes the name of either kernel."""
    batches, rows, groups, heads, _ = problem.query.shape
    row_blocks = ceil_div(rows, _ROWS)
    fields = {
        "out": params.strided(saved.out),
        "dout": params.strided(output_gradients.dout),
        "dq": params.strided(gradients.dq),
        "dlse": params.address(output_gradients.dlse),
        "delta": params.address(gradients.delta),
        "row_blocks": params.divisor(row_blocks),
        "heads": params.divisor(groups * heads),
        "heads_per_group": params.divisor(heads),
        "scale": problem.scale,
    }
    blocks, packed = row_blocks * (batches * groups * heads), variant.struct("RowParams").pack(fields | own_fields)
    return lambda name: launch.launch(variant, name, problem, blocks, _THREADS, 0, packed)
