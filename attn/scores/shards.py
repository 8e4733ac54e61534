"""Lets a score function that runs on a shard see the indices of the whole problem."""

from torch import Tensor

from attn.scores.expression import MAX_TENSORS, Expression, Node, ScoreMod


def renumbered(score_mod: ScoreMod, index: str, table: Tensor) -> ScoreMod:
    """The function with `table[index]` in place of `index`, which is "b" or "h". The table is int32."""
    expression, slot = score_mod.expression, len(score_mod.tensors)
    if expression.beyond_kernels is not None:
        raise NotImplementedError("a score_mod that is beyond the kernels cannot run on sharded DTensors")
    if (own := Node(index, "int32")) not in expression.nodes or not table.shape[0]:
        return score_mod
    if slot == MAX_TENSORS:
        raise NotImplementedError(f"on sharded DTensors a score_mod may capture at most {MAX_TENSORS - 2} tensors")
    # The index moves to the front, and the load takes its place.
    load = Node("load", "int32", (0,), slot)
    nodes = [load if node == own else node._replace(operands=_shifted(node.operands)) for node in expression.nodes]
    dloads = tuple((load + 1, by + 1) for load, by in expression.dloads)
    expression = Expression((own, *nodes), expression.value + 1, expression.dscore + 1, dloads)
    return score_mod._replace(expression=expression, tensors=(*score_mod.tensors, table))


def _shifted(places: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(place + 1 for place in places)
