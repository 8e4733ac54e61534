"""`sdpa_switch`: torch's own attention ops, run on attn.

It replaces their kernels in torch's dispatcher, and no Python name. So it reaches every caller, however it imported
the function, and torch still parses the arguments, applies autocast and lets tensor subclasses go first.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import linear

from attn import dispatch
from attn.api.attention import memory_efficient_attention
from attn.api.repeated import RepeatedAttention
from attn.backends import cuda as cuda_backend
from attn.backends.triton import tiled
from attn.bias import BlockDiagonalMask, LowerTriangularMask
from attn.core.target import target_of
from attn.core.torch_private import (
    are_transforms_active,
    dispatch_mode_count,
    is_only_under_jvp,
    nested_lengths,
    nested_like,
    never_compiled,
    unregister,
)
from attn.integrations._sdpa import is_usual, scaled_dot_product_attention

_LEFT_TO_TORCH = [("forward", "torch")]
_DEVICES = ["CPU", "CUDA"] if cuda.is_built() else ["CPU"]
_MULTI_HEAD_KEYS = [*_DEVICES, *(f"NestedTensor{device}" for device in _DEVICES)]


@contextlib.contextmanager
def sdpa_switch(*, always: bool = False) -> Iterator[None]:
    """Runs torch's `scaled_dot_product_attention`, and the modules built on it, on attn, in every thread.

    Args:
        always: Also take the calls that only the `reference` backend can run, such as a CPU's. torch is faster there.
    """
    _SWITCH.enter(always)
    try:
        yield
    finally:
        _SWITCH.leave(always)


def switch_on() -> None:
    """For the rest of the process."""
    _SWITCH.enter(False)


class _Switch:
    """Blocks may overlap, in any order. The kernels are ours while one of them is open."""

    def __init__(self) -> None:
        self.blocks: list[bool] = []  # each one's `always`
        self._lock = threading.Lock()
        self._library: torch.library.Library | None = None

    def enter(self, always: bool) -> None:
        with self._lock:
            if not self.blocks:
                self._library = _replace_kernels()
            self._change([*self.blocks, bool(always)])

    def leave(self, always: bool) -> None:
        with self._lock:
            blocks = self.blocks.copy()
            blocks.remove(bool(always))
            self._change(blocks)
            if not blocks and self._library is not None:
                unregister(self._library)

    def _change(self, blocks: list[bool]) -> None:
        # The compiler's caches on disk know a graph by its call of torch's op, which looks the same either way.
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.removesuffix(_tag(self.blocks)) + _tag(blocks)
        self.blocks = blocks


def _tag(blocks: list[bool]) -> str:
    return f"+attn(always={any(blocks)})" if blocks else ""


_SWITCH = _Switch()


def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    repeated = RepeatedAttention(None), RepeatedAttention(LowerTriangularMask())
    sdpa = functools.partial(_sdpa, torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU"), repeated)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("scaled_dot_product_attention", sdpa, "CompositeImplicitAutograd", with_keyset=True)
        for key in _MULTI_HEAD_KEYS:
            torchs = torch.library.get_kernel("aten::_native_multi_head_attention", key)
            library.impl("_native_multi_head_attention", functools.partial(_multi_head, torchs), key, with_keyset=True)
    return library


@never_compiled  # or after a graph break Dynamo would trace it, from inside the dispatcher
def _sdpa(
    torchs: Any,
    repeated: tuple[RepeatedAttention, RepeatedAttention],
    keys: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    # A transform has already taken the op, and cannot start again on an autograd.Function. A lone jvp needs none.
    transformed = are_transforms_active() and not is_only_under_jvp()
    if transformed or not (_are_dense(query, key, value, mask) and _is_ours(query, query.shape[-1], value.shape[-1])):
        _count_as_torchs()
        return torchs.call_boxed(keys, query, key, value, mask, p, is_causal, **options)
    if mask is None and not p and not torch.is_grad_enabled() and is_usual(query, key, value):
        return repeated[is_causal](query, key, value, options.get("scale"), None).transpose(1, 2)
    return scaled_dot_product_attention(query, key, value, mask, p, is_causal, **options)


def _are_dense(*tensors: Tensor | None) -> bool:
    """A tensor that wraps others, such as a DTensor, has rules of its own for torch's kernels."""
    for each in tensors:
        if each is not None and (each.is_nested or (type(each) is not Tensor and hasattr(each, "__tensor_flatten__"))):
            return False
    return tensors[0].ndim > 1 and tensors[2].ndim > 1  # type: ignore[union-attr]


def _is_ours(query: Tensor, head_dim: int, value_dim: int) -> bool:
    # With all three off, `sdpa_kernel` has asked for the math kernel.
    if not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()):
        return False
    if not (head_dim and value_dim and query.is_floating_point()):
        return False
    if True in _SWITCH.blocks:
        return True
    return query.is_cuda and _has_kernels(query.device, query.dtype, head_dim, value_dim)


def _has_kernels(device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
    """Where it has none, `reference` would run. The widths may be symbolic, so no cache can take them."""
    has_triton, has_cuda = _ready_on(device)
    if has_triton:
        return dtype is not torch.float64 and max(widths) <= tiled.MAX_HEAD_DIM
    return has_cuda and cuda_backend.has_both_passes(target_of(device), dtype, widths)


@functools.cache
def _ready_on(device: torch.device) -> tuple[bool, bool]:
    """Whether the Triton kernels can run, and else whether the CUDA ones can, which need no C compiler."""
    target = target_of(device)
    has_triton = not list(tiled.TILED.machine_refusals(target))
    return has_triton, not has_triton and cuda_backend.can_run_on(target)


def _count_as_torchs() -> None:
    if dispatch.recordings and not (torch.compiler.is_compiling() or dispatch_mode_count()):
        for recorded in dispatch.recordings:
            recorded += _LEFT_TO_TORCH  # type: ignore[arg-type]


@never_compiled
def _multi_head(torchs: Any, keys: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call for inference."""
    query, key, value, width, heads, in_weight, in_bias, out_weight, out_bias, *rest = arguments
    # The dispatcher leaves out the last arguments if they have their defaults.
    hidden, need_weights, _, mask_type = rest + [None, True, True, None][len(rest) :]
    fits = query is key is value and query.dim() == 3 and not (query.is_nested and hidden is not None)
    if need_weights or not (fits and _is_ours(query, width // heads, width // heads)):
        _count_as_torchs()
        return torchs.call_boxed(keys, *arguments)

    rows = query
    mask: Any = None if hidden is None else _bias_of(hidden, mask_type)
    if query.is_nested:  # an encoder's batch, without its padding
        query = query.contiguous()
        rows = query.values().view(1, -1, width)
        mask = BlockDiagonalMask.from_seqlens(nested_lengths(query), device=query.device)
    q, k, v = linear(rows, in_weight, in_bias).unflatten(2, (3, heads, -1)).unbind(2)
    out = linear(memory_efficient_attention(q, k, v, mask).flatten(2), out_weight, out_bias)
    return nested_like(query, out) if query.is_nested else out, None


def _bias_of(hidden: Tensor, mask_type: int | None) -> Tensor:
    """Type 1 is [B, keys]. The others broadcast to the scores, and may be expanded."""
    if mask_type == 1:
        hidden = hidden[:, None, None]
    hidden = hidden[tuple(slice(None) if stride else slice(1) for stride in hidden.stride())]
    # Added, as in training. torch's kernel hides a key at every float but 0, and so gives NaN for a position bias.
    return hidden if hidden.is_floating_point() else hidden == 0
