"""`context_parallel_attention`: checks a call, on this rank and against the others, and hands it to a strategy."""

from typing import Any, Literal

import torch
from torch import Tensor

from attn import dispatch
from attn.api.arguments import Bias, Op, make_call, mask_of
from attn.core.mask import UNBOUNDED, MaskSpec
from attn.core.torch_private import are_transforms_active
from attn.distributed import _ulysses
from attn.distributed._agreement import Claims, agree, gather_numbers
from attn.distributed._checksum import values_of
from attn.distributed._geometry import Geometry, geometry_of
from attn.distributed._layouts import DEFAULT, Layout, layout_conflict
from attn.distributed._link import Group, Link
from attn.distributed._ring import Ring
from attn.distributed._schedule import schedule_for
from attn.distributed._sharding import Sharding, check_choice, check_count, shape_apart_from
from attn.ops import Call
from attn.ops.layout import as_bghmn, as_bmghk, has_no_scores
from attn.ops.passes import specs_of

Strategy = Literal["ring", "ulysses"]


def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    group: Group = None,
    strategy: Strategy = "ring",
    layout: Layout | None = None,
    length: int | tuple[int, int] | None = None,
    check: bool = True,
    spare_sms: int = 0,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """This rank's shard of `memory_efficient_attention` over a sequence that is spread over `group`.

    Every rank of the group must make the call, and run its backward pass. Arguments not listed are the plain call's.

    Args:
        query, key, value: This rank's shards, as `shard_sequence` cuts them.
        attn_bias: The mask of the whole sequence, the same on every rank. It may not be paged.
        p: Must be 0.
        group: A process group, or one dimension of a DeviceMesh. None means all processes.
        strategy: "ring" passes K and V around while it computes. "ulysses" gives each rank some of the heads.
        layout: The one that the shards were cut with. None means "zigzag".
        length: Of the whole sequence, or (queries, keys). If None, the ranks tell each other.
        check: Whether the ranks first compare their shapes, options, masks and sinks, which waits for the device.
        spare_sms: How many multiprocessors a persistent kernel leaves free for communication kernels.
        sinks: For all heads. Its gradient, like a tensor bias's, is this rank's share of a sum over the ranks.

    Returns:
        The output for this rank's queries, or (output, lse).
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(context_parallel_attention)(
            query, key, value, attn_bias, p, scale, group=group, strategy=strategy, layout=layout, length=length,
            check=check, spare_sms=spare_sms, op=op, output_dtype=output_dtype, softcap=softcap, sinks=sinks,
            return_lse=return_lse,
        )  # fmt: skip
    if are_transforms_active():
        raise NotImplementedError("context-parallel attention cannot run under torch.func or vmap: use autograd")
    link, given_layout, layout = Link(group), layout, DEFAULT if layout is None else layout
    device = link.device_for(query)

    def check_shards() -> tuple[Call, Claims]:
        _check_options(strategy, layout, length, spare_sms)
        _check_plain({"query": query, "key": key, "value": value, "sinks": sinks})
        call = make_call(query, key, value, None, p, scale, op, output_dtype, softcap, sinks, bool(return_lse))
        if call.key_scale is not None or call.value_scale is not None:
            raise NotImplementedError("context-parallel attention does not take quantized keys or values")
        if op is not None:
            _check_op(call)
        if call.p > 0:
            raise NotImplementedError(f"context-parallel attention has no dropout, but p is {p}")
        options = {"strategy": strategy, "layout": layout, "length": length, "return_lse": bool(return_lse)}
        same = _describe_shards(call) | options | {"the type of attn_bias": type(attn_bias).__name__}
        same["sinks"] = values_of(call.sinks) if check else None
        return call, Claims(same, (query.shape[1], key.shape[1]))

    if check:
        call, sizes = agree(link, device, check_shards)
    else:
        call, claims = check_shards()
        sizes = gather_numbers(link, device, claims.own) if length is None else []
    queries, keys = _shardings(link, layout, length, call, sizes)

    def check_mask() -> tuple[tuple[MaskSpec, Geometry], Claims]:
        mask, geometry = whole_mask(attn_bias, call, queries.length, keys.length)
        _check_not_a_shards_own(mask, geometry, queries, keys)
        shards = {"query": (query, queries.length), "key": (key, keys.length), "value": (value, keys.length)}
        # With no mask, the order of the rows changes nothing.
        conflict = None if attn_bias is None else layout_conflict(link, given_layout, shards)
        if conflict and not check:
            raise ValueError(conflict)
        return (mask, geometry), Claims(_describe_mask(mask, geometry) if check else {}, complaint=conflict)

    mask, geometry = agree(link, device, check_mask)[0] if check and attn_bias is not None else check_mask()[0]
    flat = with_flat_heads(call, mask)
    if strategy == "ring":
        link.connect(device)
        results = Ring(link, schedule_for(geometry, queries, keys, link.rank), spare_sms).attend(flat)
    else:
        results = _ulysses.attend(link, flat._replace(needs_lse=bool(return_lse)), queries, keys, spare_sms)
    out = results[0].view(call.out_shape)
    return (out, results[1].view(call.lse_shape)) if return_lse else out


def whole_mask(attn_bias: Bias, call: Call, queries: int, keys: int) -> tuple[MaskSpec, Geometry]:
    """Lowers and checks the mask as the plain call would, against stand-ins for the gathered tensors."""
    query, key = (
        shard.new_empty(()).expand(shard.shape[0], rows, *shard.shape[2:])
        for shard, rows in ((call.query, queries), (call.key, keys))
    )
    try:
        mask = mask_of(attn_bias, query, key)
    except ValueError as error:
        whole = f"attn_bias must describe the whole sequence, of {queries} queries and {keys} keys, and not a shard"
        raise type(error)(f"{error} ({whole})") from None
    if mask.paged:
        raise NotImplementedError("a paged cache cannot be sharded by position, but attn_bias has block tables")
    if mask.indices is not None:
        raise NotImplementedError("context parallelism does not take a TopKMask, whose keys may lie on any rank")
    if mask.by_blocks:
        raise NotImplementedError("context-parallel attention does not take a FunctionMask or a BlockSparseMask")
    for term in (*mask.dense_terms, mask.slopes):
        _check_plain({"attn_bias": term})
    return mask, geometry_of(attn_bias, mask, query.shape[0], queries, keys)


def with_flat_heads(call: Call, mask: MaskSpec) -> Call:
    """The call under `mask`, with the one dimension of heads that the strategies expect."""
    heads = as_bmghk(call.query).shape[2:4]

    def flat_dense(dense: Tensor) -> Tensor:
        dense = as_bghmn(dense, call.query.ndim)
        return (dense if dense.shape[1:3] == (1, 1) else dense.expand(-1, *heads, -1, -1)).flatten(1, 2)

    query, key, value = (as_bmghk(tensor).flatten(2, 3) for tensor in (call.query, call.key, call.value))
    learns_bias = _learns(mask.bias)
    return call._replace(
        query=query,
        key=key,
        value=value,
        sinks=None if call.sinks is None else call.sinks.flatten(),
        mask=mask.map_dense(flat_dense),
        needs_gradient=call.needs_gradient or learns_bias,
        needs_bias_gradient=learns_bias,
    )


def _learns(bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and bias is not None and bias.requires_grad


def _check_options(strategy: Any, layout: Any, length: Any, spare_sms: Any) -> None:
    check_choice("strategy", strategy, Strategy)
    check_choice("layout", layout, Layout)
    check_count("spare_sms", spare_sms)
    if length is not None:
        for each in length if isinstance(length, tuple) and len(length) == 2 else [length]:
            check_count("length", each)


def _check_not_a_shards_own(mask: MaskSpec, geometry: Geometry, queries: Sharding, keys: Sharding) -> None:
    """Rows past the last sequence are padding, but lengths that end just where a shard does were counted on one."""
    if not mask.packed or not geometry.areas:
        return
    ends = [("query", geometry.areas[-1].queries.stop, queries)]
    if mask.k_cumulative and mask.k_lengths is None:
        ends.append(("key", geometry.areas[-1].keys.stop, keys))
    for name, end, sharding in ends:
        if 0 < end < sharding.length and end in (sharding.size(0), sharding.size(sharding.ranks - 1)):
            raise ValueError(
                f"attn_bias covers {end} rows of {name}, as one shard has, but must describe the whole sequence of "
                f"{sharding.length}; if the rest is padding, list it as one more sequence"
            )


def _check_op(call: Call) -> None:
    """An unfit choice should fail before any transfer is in flight."""
    if not has_no_scores(call):
        forward, backward = specs_of(call)
        dispatch.choose(forward)
        if call.needs_gradient:
            dispatch.choose(backward)


def _check_plain(arguments: dict[str, Any]) -> None:
    for name, argument in arguments.items():
        if hasattr(argument, "to_local"):
            raise ValueError(f"{name} must be a plain tensor on this rank, not a DTensor: see to_local()")


def _shardings(
    link: Link, layout: Layout, length: int | tuple[int, int] | None, call: Call, sizes: list[list[int]]
) -> tuple[Sharding, Sharding]:
    """`sizes` has every rank's rows of queries and of keys, unless the ranks have not told each other."""
    known = [dict(enumerate(each)) for each in sizes] or [{link.rank: x.shape[1]} for x in (call.query, call.key)]
    lengths = map(sum, sizes) if length is None else length if isinstance(length, tuple) else (length, length)
    queries, keys = (Sharding(each, link.ranks, layout) for each in lengths)
    queries.check_sizes("query", known[0])
    keys.check_sizes("key", known[1])
    return queries, keys


def _describe_shards(call: Call) -> dict[str, Any]:
    tensors = {"query": call.query, "key": call.key, "value": call.value}
    learned = [name for name, x in (tensors | {"sinks": call.sinks}).items() if x is not None and x.requires_grad]
    return {f"the shape of {name}": shape_apart_from(tensor, 1) for name, tensor in tensors.items()} | {
        "dtype": call.query.dtype,
        "the device type": call.query.device.type,
        "scale": call.scale,
        "softcap": call.softcap,
        "output_dtype": call.out_dtype,
        "the shape of sinks": _shape_of(call.sinks),
        "what requires grad": learned if torch.is_grad_enabled() else [],
    }


def _describe_mask(mask: MaskSpec, geometry: Geometry) -> dict[str, Any]:
    areas = geometry.areas
    return {
        "attn_bias's window (left, right)": tuple(None if side >= UNBOUNDED else side for side in mask[:2]),
        "attn_bias's list of query spans": [(area.queries.start, area.queries.stop) for area in areas],
        "attn_bias's list of key spans": [(area.keys.start, area.keys.stop) for area in areas],
        "attn_bias's list of diagonals": [area.diagonal for area in areas],
        "the shape of the ALiBi slopes": _shape_of(mask.slopes),
        "the shape of the float bias": _shape_of(mask.bias),
        "the shape of the bool mask": _shape_of(mask.keep),
        "the list of ALiBi slopes": values_of(mask.slopes),
        "the float bias": values_of(mask.bias),
        "the bool mask": values_of(mask.keep),
        "whether the bias requires grad": _learns(mask.bias),
        "the shape of the second float bias": _shape_of(mask.second_bias),
        "the second float bias": values_of(mask.second_bias),
        "whether the second bias requires grad": _learns(mask.second_bias),
    }


def _shape_of(tensor: Tensor | None) -> list[int] | None:
    return None if tensor is None else list(tensor.shape)
