"""Attention under a `TopKMask`. A program takes one query, with heads for the rows of its tile, and gathers its keys.

`plan` chooses tiles, `lists` finds a program's query and keys, `slices` holds wide tiles, and `output` and `gradients`
are the two passes.
"""

from collections.abc import Iterator

from attn.backends.base import Implementation, Refusal, Spec
from attn.backends.triton import decode, tiled
from attn.backends.triton.common import availability


def _refusals(spec: Spec) -> Iterator[Refusal]:
    yield from tiled.refusals(spec, decode.MAX_HEAD_DIM)
    if spec.gradients is not None and spec.gradients.dbias is not None:
        yield Refusal("gives a tensor bias no gradient under a TopKMask")
    if spec.gradients is not None and spec.deterministic:
        yield Refusal("sums dK and dV in no fixed order under a TopKMask, but determinism is asked for")


def _prepare(spec: Spec) -> None:
    from attn.backends.triton.topk.gradients import compute_gradients
    from attn.backends.triton.topk.output import compute_output

    if spec.output_gradients is None or spec.gradients is None:
        compute_output(spec.problem, spec.outputs)
    else:
        compute_gradients(spec.problem, spec.outputs, spec.output_gradients, spec.gradients)


TOPK = Implementation(
    backend=tiled.TILED.backend,
    name="triton_topk",
    prepare=_prepare,
    machine_refusals=availability.machine_refusals,
    refusals=_refusals,
    reservations=availability.reservations,
    batch_invariant=True,
    gathers=True,
)
