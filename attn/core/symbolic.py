"""Under `torch.fx.symbolic_trace` a public function is one node, as torch's own are."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node, Proxy

from attn.core.torch_private import tree_flatten, tree_unflatten


def has_proxy(query: Any, key: Any, value: Any = None) -> bool:
    return isinstance(query, Proxy) or isinstance(key, Proxy) or isinstance(value, Proxy)


def as_node(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Records a call in which some tensor is a Proxy."""
    tracer = next(leaf.tracer for leaf in tree_flatten(arguments)[0] if isinstance(leaf, Proxy))
    keywords = {
        name: _held(tracer, value) if callable(value) and not isinstance(value, Proxy) else value
        for name, value in arguments.items()
    }
    return tracer.create_proxy("call_function", function, (), keywords)


def node_of(tracer: Any, bias: Any) -> Node:
    """A graph rebuilds a bias from its tensors, since they may be computed in it."""
    leaves, structure = tree_flatten(bias)
    if len(leaves) == 1 and leaves[0] is bias:  # a class of the user's own
        return _held(tracer, bias).node
    return tracer.create_proxy("call_function", tree_unflatten, (leaves, _held(tracer, structure)), {}).node


def _held(tracer: Any, constant: Any) -> Proxy:
    name = tracer.get_fresh_qualname("_attn_constant")
    setattr(tracer.root, name, constant)
    return tracer.create_proxy("get_attr", name, (), {})
