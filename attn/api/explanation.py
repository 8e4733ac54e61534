"""`explain`: which backends a call would run on, and why not the others."""

import dataclasses

import torch
from torch import Tensor

from attn import dispatch
from attn.api.arguments import KV, Bias, Op, make_call
from attn.core.blockscaled import Precision
from attn.core.facts import Facts
from attn.core.target import target_named, target_of
from attn.ops import layout

_Reasons = dict[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The backend chosen for each pass, and every other backend's reasons, by name.

    A pass has None if no backend would run it: the tensors are empty, the one that `op` names is unfit, or none takes
    the call at that `precision`.
    """

    target: str
    forward: str | None
    backward: str | None
    forward_reasons: _Reasons
    backward_reasons: _Reasons

    def __str__(self) -> str:
        lines = []
        for direction, chosen, reasons in (
            ("forward", self.forward, self.forward_reasons),
            ("backward", self.backward, self.backward_reasons),
        ):
            lines.append(f"{direction} on {self.target}: {chosen or 'no backend'}")
            lines += [f"  not {name}: {'; '.join(against)}" for name, against in reasons.items()]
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
    target: str | None = None,
) -> Explanation:
    """Says where `memory_efficient_attention` would run with these arguments, and launches nothing.

    `target` ("sm_90", "gfx942", "cpu", "mps") asks about another machine; the tensors may then be CPU or meta ones.
    The backward pass is the one that would run if a gradient were needed.
    """
    extras = softcap, sinks, bool(return_lse), out, batch_invariant, precision
    call = make_call(query, key, value, attn_bias, p, scale, op, output_dtype, *extras)
    machine = target_of(query.device) if target is None else target_named(str(target))
    if layout.has_no_scores(call):
        reasons: _Reasons = {backend.NAME: ("there are no scores to compute",) for backend in dispatch.PRIORITY}
        return Explanation(str(machine), None, None, reasons, dict(reasons))

    if call.p > 0:
        call = call._replace(seed=torch.empty(1, dtype=torch.int64, device="meta"))
    out = layout.as_bmghk(torch.empty(call.out_shape, dtype=call.out_dtype, device="meta") if out is None else out)
    forward_facts = layout.facts_of(call, layout.forward_problem(call), out, machine)
    backward_facts = layout.facts_of(call._replace(needs_gradient=True), layout.backward_problem(call), out, machine)
    forward, forward_reasons = _survey("forward", forward_facts, call.forward_op)
    backward, backward_reasons = _survey("backward", backward_facts, call.backward_op)
    return Explanation(str(machine), forward, backward, forward_reasons, backward_reasons)


def _survey(direction: dispatch.Pass, facts: Facts, forced: str | None) -> tuple[str | None, _Reasons]:
    chosen = None
    reasons: _Reasons = {}
    for backend in dispatch.PRIORITY:
        name = backend.NAME
        in_the_running = chosen is None and forced in (None, name)
        ask = dispatch.refusals if in_the_running else dispatch.refusals_if_installed
        if refusals := ask(backend, direction, facts, forced=name == forced):
            reasons[name] = tuple(map(str, refusals))
        elif forced not in (None, name):
            reasons[name] = (f"op asks for {forced}",)
        elif chosen is not None:
            reasons[name] = (f"{chosen} comes first",)
        else:
            chosen = name
    return chosen, reasons
