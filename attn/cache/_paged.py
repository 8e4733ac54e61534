"""`PagedKVCache`: the keys and values of many sequences, in pages that they take, share and give back."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.cache import _checks as checks
from attn.cache import _state
from attn.cache._pages import PagePool
from attn.cache._rope import Rope
from attn.cache._store import Quantization, Store, quantization_of, set_calibrations
from attn.cache._tables import Step, Tables
from attn.cache._write import Cache, count_tokens, write_kv
from attn.core import lost_writes
from attn.core.arithmetic import ceil_div
from attn.core.checks import check_float_dtype
from attn.core.mask import MAX_LENGTH
from attn.core.quantized import Format, QuantizedKV
from attn.core.storage import Unstorable
from attn.core.torch_private import is_exporting

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _exclusive(
    method: Callable[Concatenate["PagedKVCache", _Arguments], _Result],
) -> Callable[Concatenate["PagedKVCache", _Arguments], _Result]:
    """Keeps two threads from taking the same page."""

    @functools.wraps(method)
    def locked(cache: "PagedKVCache", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with cache._lock:
            return method(cache, *args, **kwargs)

    return locked


class PagedKVCache(Unstorable):
    """A KV cache for every layer of a model. It has one step at a time, whichever thread began it.

        step = cache.reserve({sequence: new_tokens, ...})           # once for each forward pass
        query = cache.append(layer, key, value, step, query=query, rope=rope)       # in each layer
        out = attn.memory_efficient_attention(query, *cache[layer], step.mask)

    Args:
        pages, page_size: Together, the tokens that it holds.
        value_dim: `head_dim` if None.
        key_format, value_format: A `Quantization`, or a format's name for scales by token. None stores `dtype`.
        values_in_keys: The values are the first `value_dim` features of the keys, as in MLA, and take no memory.
        max_batch, max_length: The most sequences in a step, and tokens in a sequence (by default, all that fit).
            The page table has an int32 for each page of each.
    """

    _WHY_UNSTORABLE = "store its state_dict(), which holds the formats and scales, and gather() any tokens to keep"

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        pages: int,
        page_size: int = 16,
        value_dim: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        key_format: Quantization | Format | None = None,
        value_format: Quantization | Format | None = None,
        values_in_keys: bool = False,
        max_batch: int = 64,
        max_length: int | None = None,
    ) -> None:
        sizes = {"layers": layers, "pages": pages, "page_size": page_size, "kv_heads": kv_heads, "head_dim": head_dim}
        *rows, head_dim = (checks.integer(name, size, 1) for name, size in sizes.items())
        self.layers, self.pages, self.page_size, _ = rows
        capacity = checks.integer("pages * page_size", self.pages * self.page_size, 1, MAX_LENGTH)
        value_dim = head_dim if value_dim is None else checks.integer("value_dim", value_dim, 1)
        self.max_batch = checks.integer("max_batch", max_batch, 1)
        self.max_length = capacity if max_length is None else checks.integer("max_length", max_length, 1, MAX_LENGTH)
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        check_float_dtype("dtype", self.dtype)
        self.device = torch.empty(0, device=device).device
        keys = quantization_of("key_format", key_format, head_dim)
        values = quantization_of("value_format", value_format, value_dim)
        if values_in_keys:
            _check_values_in_keys(keys, values, head_dim, value_dim)

        self._lock = threading.RLock()
        self._pool = PagePool(self.pages, self.page_size)
        self._max_tokens = 2 * capacity + self.max_batch  # leaves room to pad any step to a power of two
        with torch.inference_mode(False):  # or they could be changed only in inference mode
            self._tables = Tables(self._pool, self.max_batch, self.max_length, self._max_tokens, self.device)
            self._stores = {"key": Store((*rows, head_dim), keys, self.dtype, self.device)}
            if values_in_keys:
                self._values = [_first_features(layer, value_dim) for layer in self._stores["key"].layers]
            else:
                self._stores["value"] = Store((*rows, value_dim), values, self.dtype, self.device)
                self._values = self._stores["value"].layers

    def __getitem__(self, layer: int) -> tuple[Cache, Cache]:
        """A layer's keys and values for attention, [pages, page_size, kv_heads, dim] each."""
        if not 0 <= (layer := checks.integer("layer", layer)) < self.layers:
            raise IndexError(f"layer must be from 0 to {self.layers - 1}, not {layer}")
        return self._stores["key"].layers[layer], self._values[layer]

    __iter__ = None  # Python would otherwise iterate by `__getitem__`, and a loop might be meant for the sequences

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with self._lock:
            memo[id(self._lock)] = threading.RLock()
            return super().__deepcopy__(memo)

    def __repr__(self) -> str:
        return (
            f"PagedKVCache({self.layers} layers on {self.device}, {len(self.sequences)} sequences, "
            f"{self.free_pages} of {self.pages} pages of {self.page_size} free)"
        )

    @property
    @_exclusive
    def free_pages(self) -> int:
        return self._pool.free_pages

    @property
    def sequences(self) -> list[int]:
        return list(self._pool.sequences)

    @property
    def nbytes(self) -> int:
        """The memory of the pages, with their scales."""
        return sum(tensor.nbytes for store in self._stores.values() for tensor in store.paged)

    def length(self, sequence: int) -> int:
        return self._pool[sequence].length

    @_exclusive
    def allocate(self) -> int:
        """Starts an empty sequence, and returns its id."""
        return self._pool.allocate()

    @_exclusive
    def fork(self, sequence: int, length: int | None = None) -> int:
        """Starts a sequence that shares the first `length` tokens of another, by default all. It takes no page."""
        return self._pool.fork(sequence, length)

    @_exclusive
    def truncate(self, sequence: int, length: int) -> None:
        """Forgets the tokens from position `length` on."""
        self._pool.truncate(sequence, length)

    @_exclusive
    def free(self, sequence: int) -> None:
        """Ends a sequence. Each of its pages is free once no other holds it."""
        self._pool.remove(sequence)

    @_exclusive
    def reserve(
        self, new_tokens: Mapping[int, int], *, pad_sequences: int | None = None, pad_tokens: int | None = None
    ) -> Step:
        """Lengthens sequences, and describes the forward pass that must then `append` their tokens in every layer.

        Until a token is appended, it reads as NaN. Steps of the same padded sizes have their tensors at the same
        addresses, so one CUDA graph serves them all.

        Raises:
            OutOfPages: And nothing has changed.
        """
        counts, sequences = self._batch("new_tokens", new_tokens, pad_sequences)
        for sequence, count in counts.items():
            if self.max_length < (length := self.length(sequence) + count) <= self.pages * self.page_size:
                raise ValueError(f"sequence {sequence} would have {length} tokens, but max_length is {self.max_length}")
        tokens = rows = sum(counts.values())
        if pad_tokens is not None:
            rows = checks.integer("pad_tokens", pad_tokens, tokens, max(tokens, self._max_tokens))
        self._check_appended(counts)
        growth = self._pool.plan(counts)
        lists = self._tables.lists(growth.holdings, counts, sequences, rows)
        # This touches only slots that no sequence holds yet, so until `grow` a failure leaves nothing behind.
        if growth.copies:
            sources, targets = (self._tables.upload(pages) for pages in zip(*growth.copies, strict=True))
            for store in self._stores.values():
                store.copy_pages(sources, targets)
        slots = lists.slots[:tokens].long()
        for store in self._stores.values():
            store.blank(slots)
        step = self._tables.begin(lists, growth.holdings, counts, padded=pad_sequences is not None, causal=True)
        try:
            self._pool.grow(growth)
        except BaseException:
            self._tables.end()  # or a graph could still write by it
            raise
        return step

    @_exclusive
    def prefix_mask(self, queries: Mapping[int, int], *, pad_sequences: int | None = None) -> SequenceMask:
        """Lets so many queries of each sequence see all of it, for `tree_attention`. It ends the current step."""
        counts, sequences = self._batch("queries", queries, pad_sequences)
        holdings = {sequence: self._pool[sequence] for sequence in counts}
        self._check_appended(counts)
        lists = self._tables.lists(holdings, counts, sequences, tokens=0)
        return self._tables.begin(lists, holdings, counts, padded=pad_sequences is not None, causal=False).mask

    def append(
        self,
        layer: int,
        key: Tensor,
        value: Tensor | None,
        step: Step,
        *,
        query: Tensor | None = None,
        rope: Rope | None = None,
        out: Tensor | None = None,
    ) -> Tensor | None:
        """`write_kv` for a step's tokens, [1, tokens, kv_heads, dim]. Returns the turned query, if one is given."""
        keys, values = self[self._layer(layer)]
        if not isinstance(step, Step):
            raise ValueError(f"step must be the Step that reserve() returned, not {type(step).__name__}")
        if is_exporting():
            raise ValueError(
                "an exported append() would write to the program's own copy of the pages: "
                "pass cache[layer] and the step as inputs, and call write_kv"
            )
        # Compiled code guards on whether the two are one tensor, which is so at every step.
        if (current := self._tables.current) is None or step.slots is not current.slots:
            raise ValueError(
                "step is not this cache's current one: it is another cache's, or a later reserve() or prefix_mask() "
                "has ended it"
            )
        if (tokens := count_tokens(key)) != step.slots.shape[0]:
            raise ValueError(f"key has {tokens} tokens, but the step has {step.slots.shape[0]}")
        for name, store in self._stores.items():
            if layer in store.uncalibrated:
                raise RuntimeError(f"layer {layer} has no {name} scales yet: call calibrate() or load_state_dict()")
        if "value" not in self._stores and value is not None:
            raise ValueError("value must be None, since the cache has values_in_keys=True")
        value_cache = values if "value" in self._stores else None
        positions = None if rope is None else step.positions
        return write_kv(key, value, keys, value_cache, step.slots, query=query, rope=rope, positions=positions, out=out)

    @_exclusive
    def gather(self, layer: int, sequence: int) -> tuple[Tensor, Tensor]:
        """A copy of a sequence's keys and values, [length, kv_heads, dim] each, in the cache's `dtype`."""
        lost_writes.raise_pending()
        holding, layer = self._pool[sequence], self._layer(layer)
        pages = self._tables.upload(holding.pages or [0])

        def read(cache: Cache, store: Store) -> Tensor:
            if not isinstance(cache, QuantizedKV):
                return cache[pages].flatten(0, 1)[: holding.length]
            rows = cache.map_rows(lambda rows: rows[pages]).dequantize(self.dtype).flatten(0, 1)[: holding.length]
            if store.pattern is not None:
                slots = self._tables.upload(self._pool.slots(holding, range(holding.length)))
                rows.masked_fill_(store.holds_pattern(slots, layer)[:, None, None], torch.nan)
            return rows

        keys, values = self[layer]
        return read(keys, self._stores["key"]), read(values, self._stores.get("value", self._stores["key"]))

    @_exclusive
    def calibrate(self, layer: int, key: Tensor, value: Tensor | None, *, headroom: float = 1.0) -> None:
        """Widens a layer's fixed scales to cover `headroom` times these samples, [..., kv_heads, dim].

        The keys must be as they will be stored, after RoPE. This waits for the device.
        """
        layer, headroom = self._layer(layer), checks.positive("headroom", headroom)
        samples = {"key": key, "value": value}
        widened = {name: store.widened(name, layer, samples[name], headroom) for name, store in self._stores.items()}
        self._set_calibrations({name: scales for name, scales in widened.items() if scales is not None})

    def state_dict(self) -> dict[str, Any]:
        """The formats and the calibrated scales, without the tokens. `torch.save` can write it."""
        return _state.state_of(self._stores)

    @_exclusive
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the scales of a cache with the same layers, heads and formats; or raises, and changes nothing."""
        self._set_calibrations(_state.calibrations_in(state, self._stores))

    def _set_calibrations(self, calibrations: Mapping[str, Tensor]) -> None:
        if calibrations and (used := self.pages - self.free_pages):
            raise RuntimeError(f"new scales would change the tokens in {used} pages: free their sequences first")
        if calibrations:
            set_calibrations({self._stores[name]: calibration for name, calibration in calibrations.items()})

    def _check_appended(self, sequences: Iterable[int]) -> None:
        """Where neither keys nor values can be NaN, attention would not show a token that never came."""
        if any(store.pattern is None for store in self._stores.values()):
            return
        # A layer takes all of a step's tokens or none, so the first speaks for them.
        holdings = [self._pool[sequence] for sequence in sequences]
        firsts = [self._pool.slots(each, [each.latest])[0] for each in holdings if each.latest < each.length]
        slots = self._tables.upload(firsts)
        blanks = (store.holds_pattern(slots, slice(None)) for store in self._stores.values())
        blank = functools.reduce(torch.logical_and, blanks)
        for layer in set[int]().union(*(store.uncalibrated for store in self._stores.values())):
            blank[layer].zero_()  # such a layer is not in use
        lost_writes.report(lost_writes.Cause.NOT_APPENDED, blank)

    def _layer(self, layer: int) -> int:
        return checks.integer("layer", layer, 0, self.layers - 1)

    def _batch(self, name: str, counts: Mapping[int, int], pad_sequences: int | None) -> tuple[dict[int, int], int]:
        """The counts, and the number of sequences with any padding."""
        lost_writes.raise_pending()
        if not isinstance(counts, Mapping):
            raise ValueError(f"{name} must be a dictionary from sequences to counts, not {type(counts).__name__}")
        if len(counts) > self.max_batch:
            raise ValueError(f"{name} has {len(counts)} sequences, but max_batch is {self.max_batch}")
        checked = {
            sequence: checks.integer(f"{name}[{sequence!r}]", n, 0, MAX_LENGTH) for sequence, n in counts.items()
        }
        if pad_sequences is None:
            return checked, len(checked)
        return checked, checks.integer("pad_sequences", pad_sequences, len(checked), self.max_batch)


def _check_values_in_keys(
    keys: Quantization | None, values: Quantization | None, head_dim: int, value_dim: int
) -> None:
    if values is not None:
        raise ValueError(f"with values_in_keys, value_format must be None, not {values}")
    if value_dim > head_dim:
        raise ValueError(f"with values_in_keys, value_dim must be at most head_dim, {head_dim}, not {value_dim}")
    if keys is not None:
        unit = head_dim // keys.groups if keys.groups > 1 else 2 if keys.format == "int4" else 1
        if value_dim % unit:
            raise ValueError(f"with values_in_keys and {keys}, value_dim must be a multiple of {unit}, not {value_dim}")


def _first_features(keys: Cache, features: int) -> Cache:
    if not isinstance(keys, QuantizedKV):
        return keys[..., :features]
    width, groups = (ceil_div(size * features, keys.shape[-1]) for size in (keys.codes.shape[-1], keys.groups))
    shift = None if keys.shift is None else keys.shift[..., :groups]
    return QuantizedKV(keys.codes[..., :width], keys.format, keys.scale[..., :groups], shift)
