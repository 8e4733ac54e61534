"""`explain`: which backends a call would run on, and why not the others."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from attn import dispatch
from attn.api.arguments import KV, Bias, Op, make_call
from attn.api.scored import traced, with_score_mod
from attn.backends.base import Implementation, Spec
from attn.core.blockscaled import Precision
from attn.core.target import target_named, target_of
from attn.ops import layout, passes
from attn.ops.checks import check_call
from attn.scores.tracing import ScoreFunction

_Reasons = dict[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` returns: the backend chosen for each pass, and why not the others. Print it to read all of that.

    Attributes:
        target: The machine that was asked about.
        forward, backward: The name of the chosen backend. It is None if the tensors are empty, the backend that `op`
            names cannot run the pass, or none takes the call at that `precision`.
        forward_reasons, backward_reasons: Why each other backend was not chosen, by its name.
        forward_implementation, backward_implementation: Which of the backend's kernels runs, such as "cuda_decode".
            A name that ends in "_mixed" leaves the decodes of a mixed batch to "split_k".
        forward_passed_over, backward_passed_over: Why the backend's preferred kernels were not chosen, by their names.
    """

    target: str
    forward: str | None
    backward: str | None
    forward_reasons: _Reasons
    backward_reasons: _Reasons
    forward_implementation: str | None = None
    backward_implementation: str | None = None
    forward_passed_over: _Reasons | None = None
    backward_passed_over: _Reasons | None = None

    def __str__(self) -> str:
        lines = []
        for direction in ("forward", "backward"):
            chosen, reasons, implementation, passed_over = (
                getattr(self, direction + field) for field in ("", "_reasons", "_implementation", "_passed_over")
            )
            detail = "" if implementation in (None, chosen) else f" ({implementation})"
            lines.append(f"{direction} on {self.target}: {chosen or 'no backend'}{detail}")
            lines += [
                f"  not {name}: {'; '.join(against)}" for name, against in ((passed_over or {}) | reasons).items()
            ]
        return "\n".join(lines)


def explain(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
    target: str | None = None,
) -> Explanation:
    """Says where `memory_efficient_attention` would run with these arguments, and launches nothing.

    `target` ("sm_90", "gfx942", "cpu", "mps") asks about another machine; the tensors may then be CPU or meta ones.
    The backward pass is the one that would run if a gradient were needed.
    """
    options = {"batch_invariant": batch_invariant, "precision": precision, "deterministic": deterministic}
    options["scored"] = score_mod is not None
    call = make_call(
        query, key, value, attn_bias, p, scale, op, output_dtype, softcap, sinks, bool(return_lse), out=out, **options
    )
    if score_mod is not None:
        call = with_score_mod(call, traced(score_mod, call.query))
        check_call(call, out)
    machine = target_of(query.device) if target is None else target_named(str(target))
    if layout.has_no_scores(call):
        reasons: _Reasons = dict.fromkeys(dispatch.backend_names(), ("there are no scores to compute",))
        return Explanation(str(machine), None, None, reasons, dict(reasons))

    if call.p > 0:
        call = call._replace(seed=torch.empty(1, dtype=torch.int64, device="meta"))
    forward, backward = map(_survey, passes.specs_of(call, out, machine))
    return Explanation(str(machine), *(each for pair in zip(forward, backward, strict=True) for each in pair))


def _survey(spec: Spec) -> tuple[Any, ...]:
    """The backend, the other backends' reasons, the implementation, and the reasons of those before it."""
    chosen: Implementation | None = None
    reasons: _Reasons = {}
    passed_over: dict[Implementation, tuple[str, ...]] = {}
    for each in dispatch.candidates(spec):
        if chosen is not None and each.backend == chosen.backend:
            continue
        allowed = spec.op in (None, each.backend)
        ask = dispatch.refusals if allowed and chosen is None else dispatch.refusals_if_installed
        if refusals := ask(each, spec):
            reasons[each.backend] = passed_over[each] = tuple(map(str, refusals))
        elif not allowed:
            reasons[each.backend] = (f"op asks for {spec.op}",)
        elif chosen is not None:
            reasons[each.backend] = (f"{chosen.backend} comes first",)
        else:
            chosen = each
    if chosen is None:
        return None, reasons, None, None
    reasons.pop(chosen.backend, None)
    siblings = {
        each.name: why for each, why in passed_over.items() if each.backend == chosen.backend and not each.parts
    }
    return chosen.backend, reasons, chosen.name, siblings
