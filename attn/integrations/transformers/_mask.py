"""The mask builder that transformers calls once for each forward pass, and the tensor that it returns."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_fake_tensor

from attn.bias import FunctionMask
from attn.core.torch_private import unseen_by_jit, without_subclass_functions
from attn.integrations.transformers._documents import needs_dense_rules
from attn.integrations.transformers._pattern import Pattern
from attn.integrations.transformers._rules import MaskFunction, rule_of

# What can be answered, or done, without the values. `__get__` and `__set__` stand for properties such as `shape`.
_METADATA = frozenset(
    {"__get__", "__set__", "__len__", "size", "dim", "ndimension", "numel", "stride", "storage_offset"}
    | {"is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "element_size", "requires_grad_"}
    | {"_is_view", "untyped_storage", "is_contiguous"}
)
_VALUE_PROPERTIES = (Tensor.data.__get__, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


class LazyMask(Tensor):
    """Stands for the additive [B, 1, Mq, Mk] mask of eager attention, and holds only its `Pattern`.

    It has to be a 4-D tensor, since `generate` sends masks through the builder twice. A model that computes with
    its mask gets the real values, and attention then uses those too, in case they were changed in place.
    """

    pattern: Pattern
    dense: Tensor | None
    memo: tuple[Any, ...] = (None,) * 4  # what the first layer of a forward pass made of it

    @staticmethod
    def of(
        pattern: Pattern, dtype: torch.dtype, device: torch.device | str, dense: Tensor | None, heads: int = 1
    ) -> "LazyMask":
        shape = pattern.batch, heads, pattern.queries, pattern.keys
        # NaN, so that anything which reaches around `__torch_function__` cannot go unnoticed.
        mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
        mask.pattern, mask.dense = pattern, dense
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _METADATA and (torch.compiler.is_dynamo_compiling() or func not in _VALUE_PROPERTIES):
            with without_subclass_functions():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, LazyMask) and (mask.dense is None or not mask.dense.requires_grad):
            if name in ("contiguous", "detach"):
                return mask
            if name == "to" and (like := _empty_like(mask).to(*args[1:], **kwargs)).is_floating_point():
                dense = None if mask.dense is None else mask.dense.to(*args[1:], **kwargs)
                return LazyMask.of(mask.pattern.to(like.device), like.dtype, like.device, dense, mask.shape[1])
            if name == "repeat_interleave" and mask.dense is None and mask.shape[1] > 1 and kwargs == {"dim": 1}:
                return LazyMask.of(mask.pattern, mask.dtype, mask.device, None, mask.shape[1] * args[1])  # for GQA
        return func(*with_values(args), **{key: with_values(value) for key, value in kwargs.items()})


def _empty_like(mask: LazyMask) -> Tensor:
    return torch.empty(0, dtype=mask.dtype, device=mask.device)


def with_values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)([with_values(item) for item in argument])
    if not isinstance(argument, LazyMask):
        return argument
    if argument.dense is None:
        if not torch.compiler.is_compiling():
            warnings.warn("this model computes with its attention mask, so attn has to build it in full", stacklevel=1)
        mask = argument.pattern.sparse or argument.pattern.by_row()
        dense = mask.materialize(argument.shape, argument.dtype, argument.device)
        argument.dense = dense.clamp(min=torch.finfo(argument.dtype).min)
    return argument.dense


def is_traced_with_fakes() -> bool:
    """A fake tensor, which torch.export traces with, cannot become a `LazyMask`."""
    return not torch.compiler.is_dynamo_compiling() and is_fake_tensor(torch.empty(0))


def _function_mask(
    function: MaskFunction, place: tuple[Any, ...], padding: Tensor | None, device: torch.device | str
) -> FunctionMask:
    batch, queries, keys, q_offset, kv_offset = place
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, keys, kv_offset).to(device, torch.bool).expand(batch, -1)
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(padding))
    function = masking_utils.add_offsets_to_mask_function(function, q_offset, kv_offset)
    return FunctionMask(function, queries, keys, batch=batch, heads=1, device=device)


def _dense_mask(place: tuple[Any, ...], *arguments: Any, **hints: Any) -> Tensor | None:
    if not (torch.jit.is_tracing() and hints.get("use_vmap")):
        return masking_utils.eager_mask(*place, *arguments, **hints)
    # The tracer crashes in vmap. Broadcast indices serve most functions, and the example shows whether they do.
    dense = masking_utils.eager_mask(*place, *arguments, **hints | {"use_vmap": False})
    with unseen_by_jit():
        if dense is None or torch.equal(dense, masking_utils.eager_mask(*map(int, place), *arguments, **hints)):
            return dense
    raise NotImplementedError("torch.jit.trace cannot record a mask function that needs vmap: use torch.export")


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor | None:
    """A `LazyMask`, with a band for a function that we know, and otherwise with a `FunctionMask`."""
    rule = rule_of(mask_function)
    if rule is not None and rule.documents is not None:
        # Under `use_vmap` the numbers are a model's own, and one document may then lie in several places.
        alone = attention_mask is None and q_length == kv_length == rule.documents.shape[1]
        rule = rule if alone and not hints.get("use_vmap") else None
    if rule is not None and rule.restarts and rule.documents is None:
        rule = None
    is_fake, is_empty = is_traced_with_fakes(), 0 in (batch_size, q_length, kv_length)
    place = batch_size, q_length, kv_length, q_offset, kv_offset
    dense = sparse = None
    # One query's values are few, and quicker to build.
    if rule is None and q_length > 1 and not (is_fake or is_empty or needs_dense_rules()):
        sparse = _function_mask(mask_function, place, attention_mask, device)
    elif rule is None or is_fake or is_empty:
        dense = _dense_mask(place, mask_function, attention_mask, dtype, device=device, **hints)
        if dense is None or is_empty:
            return dense

    offset = q_offset - kv_offset  # a copy, as it must be: the first layer advances a static cache's own tensor
    if isinstance(offset, Tensor):
        offset = offset.to(device, torch.int32).expand(batch_size).contiguous()
    left, right = (None, None) if rule is None else (rule.left, rule.right)
    pattern = Pattern(batch_size, q_length, kv_length, left, right, offset, sparse=sparse)
    unmasked_is_none = hints.get("allow_is_bidirectional_skip", False)
    # Beside such a mask the padding serves only to find documents, and one query has none.
    if attention_mask is not None and (dense is None or q_length > 1):
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        padding = padding[:, kv_offset : kv_offset + kv_length].to(device, torch.bool).expand(batch_size, -1)
        # transformers forbids skipping where a compiled step needs every mask in the same form.
        pattern = pattern.padded(padding, keep_form=not (unmasked_is_none or hints.get("allow_is_causal_skip", False)))
    elif rule is not None and rule.documents is not None:
        documents = rule.documents.to(device)
        pattern = pattern.packed(torch.diff(documents, prepend=documents[:, :1] - 1) != 0)
    if is_fake:
        dense.pattern = pattern  # type: ignore[union-attr]
        return dense
    hides_nothing = pattern.padding is None and pattern.documents is None and left is None and right is None
    if unmasked_is_none and hides_nothing and rule is not None:
        return None
    return LazyMask.of(pattern, dtype, device, dense)
