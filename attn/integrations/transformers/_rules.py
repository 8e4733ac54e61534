"""What transformers' mask functions mean.

A mask function is a closure over other closures, and torch.compile cannot look inside one. So the factories that
make them are wrapped, to leave a label on each. The functions themselves stay as they are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Rule(NamedTuple):
    """A query sees `left` keys before its position and `right` after it (None: all), in its own document."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [B, M]: the number of each token's document
    # Positions start again in each document. That changes no distance inside one, and means nothing across two.
    restarts: bool = False


def rule_of(function: MaskFunction) -> Rule | None:
    """None if only evaluating the function can tell."""
    if function is masking_utils.causal_mask_function:
        return Rule(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Rule()
    return getattr(function, "attn_rule", None)


def _intersection(*functions: MaskFunction) -> Rule | None:
    whole = Rule()
    for function in functions:
        part = rule_of(function)
        if part is None or (part.documents is not None and whole.documents is not None):
            return None
        documents = whole.documents if part.documents is None else part.documents
        restarts = whole.restarts or part.restarts
        whole = Rule(_nearer(whole.left, part.left), _nearer(whole.right, part.right), documents, restarts)
    return whole


def _nearer(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def _window_before(sliding_window: Any) -> Rule | None:
    return Rule(left=sliding_window - 1) if isinstance(sliding_window, int) and sliding_window > 0 else None


def _window_around(sliding_window: Any) -> Rule | None:
    return Rule(sliding_window, sliding_window) if isinstance(sliding_window, int) and sliding_window >= 0 else None


def _packed(packed_sequence_mask: Tensor) -> Rule:
    return Rule(documents=packed_sequence_mask)


def _restarted(mask_function: MaskFunction, position_ids: Tensor) -> Rule | None:
    rule = rule_of(mask_function)
    return None if rule is None or rule.documents is not None else Rule(rule.left, rule.right, restarts=True)


_MEANINGS: dict[str, Callable[..., Rule | None]] = {
    "and_masks": _intersection,
    "sliding_window_overlay": _window_before,
    "sliding_window_bidirectional_overlay": _window_around,
    "packed_sequence_mask_function": _packed,
    "remap_positions_for_packed_sequence": _restarted,
}


def label_mask_functions() -> None:
    for name, meaning in _MEANINGS.items():
        factory = getattr(masking_utils, name, None)
        if factory is not None and factory.__module__ != __name__:
            setattr(masking_utils, name, _labelling(factory, meaning))


def _labelling(factory: Callable[..., Any], meaning: Callable[..., Rule | None]) -> Callable[..., MaskFunction]:
    def make(*args: Any, **kwargs: Any) -> MaskFunction:
        function = factory(*args, **kwargs)
        function.attn_rule = meaning(*args, **kwargs)
        return function

    return make
