"""Biases as pytree nodes, so that they can be inputs of exported programs.

Tensors are the leaves and the rule (class, window, page size) is the structure. What the host knows of the lengths
travels along, but takes no part in comparing structures: one program serves all lengths.
"""

from typing import Any

from torch import Tensor
from torch.fx import Proxy

from attn.bias._base import AttentionBias
from attn.bias._seqinfo import _SeqLenInfo
from attn.core.torch_private import GetAttrKey, register_pytree_node

# Every attribute of a seqinfo but its tensors is of this kind too.
_HOST_ATTRIBUTES = ("_batch_sizes", "max_seqlen_q", "max_seqlen_k", "_few_queries", "causal_diagonal")
_UNSET_BY_NONE = ("_left", "_right")  # then left out of the structure, which stored programs compare


class _Structure:
    def __init__(
        self, children: list[str], aliases: dict[str, str], rule: dict[str, Any], host: dict[str, Any]
    ) -> None:
        self.children, self.aliases, self.rule, self.host = children, aliases, rule, host

    def dump(self) -> list[Any]:
        return [self.children, self.aliases, self.rule]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self.dump() == other.dump()

    def __hash__(self) -> int:
        return hash(tuple(self.children))

    def __repr__(self) -> str:
        return repr(self.dump())


def _flatten(node: Any) -> tuple[list[Any], _Structure]:
    children: dict[str, Any] = {}
    aliases, rule, host = {}, {}, {}
    for name, value in sorted(node.__dict__.items()):
        if name in _HOST_ATTRIBUTES or (isinstance(node, _SeqLenInfo) and name not in node._TABLES):
            host[name] = value
        elif not isinstance(value, Tensor | Proxy | AttentionBias | _SeqLenInfo | tuple):
            if value is not None or name not in _UNSET_BY_NONE:
                rule[name] = value
        # Export takes one tensor passed twice for one input, so sharing has to be part of the structure.
        elif twins := [other for other, child in children.items() if child is value]:
            aliases[name] = twins[0]
        else:
            children[name] = value
    return list(children.values()), _Structure(list(children), aliases, rule, host)


def _flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], _Structure]:
    children, structure = _flatten(node)
    return list(zip(map(GetAttrKey, structure.children), children, strict=True)), structure


def register(cls: type) -> None:
    def unflatten(children: Any, structure: _Structure) -> Any:
        # No constructor: transforms put other things than tensors at the leaves.
        node: Any = object.__new__(cls)
        values = dict(zip(structure.children, children, strict=True))
        shared = {name: values[twin] for name, twin in structure.aliases.items()}
        for name, value in {**structure.host, **structure.rule, **values, **shared}.items():
            setattr(node, name, value)
        return node

    register_pytree_node(
        cls,
        _flatten,
        unflatten,
        serialized_type_name=f"attn.bias.{cls.__name__}",
        to_dumpable_context=_Structure.dump,
        from_dumpable_context=lambda dumped: _Structure(dumped[0], dumped[1], dumped[2], {}),
        flatten_with_keys_fn=_flatten_with_keys,
    )
