"""`PagedKVCache`: the keys and values of many sequences, in pages that they take, share and give back."""

import functools
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

from attn.bias import AttentionBias, SequenceMask
from attn.cache import _checks as checks
from attn.cache import _layers, _state
from attn.cache._job_checks import count_tokens
from attn.cache._pages import Copy, Holding, Ledger, Pool
from attn.cache._rope import Rope
from attn.cache._step import HybridStep, Step, layer_index
from attn.cache._store import Quantization, Store, set_calibrations
from attn.cache._tables import Batch, Tables, upload
from attn.cache._write import Cache, write_kv
from attn.cache.tree import TreeAttnMetadata
from attn.core import lost_writes
from attn.core.checks import check_device, check_float_dtype
from attn.core.mask import MAX_LENGTH
from attn.core.quantized import Format, QuantizedKV
from attn.core.storage import Unstorable
from attn.core.torch_private import is_exporting

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Option = TypeVar("_Option")
ByLayer: TypeAlias = _Option | Sequence[_Option]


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
        out = attn.memory_efficient_attention(query, *cache[layer], step[layer].mask)

    An option that is `ByLayer` takes one value, or a list with an entry for each layer.

    Args:
        layers, kv_heads, head_dim: Those of the model.
        dtype, device: torch's defaults if None.
        pages, page_size: Together, the tokens that a layer holds. Layers of one window have the same `pages`.
        window_left: The keys that a query sees before its own, by default all. `reserve` gives back earlier pages.
        max_rollback: So many more tokens stay behind a window, so that `truncate` and `fork` can go that far back.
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
        kv_heads: ByLayer[int],
        head_dim: ByLayer[int],
        pages: ByLayer[int],
        page_size: int = 16,
        value_dim: ByLayer[int | None] = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        key_format: ByLayer[Quantization | Format | None] = None,
        value_format: ByLayer[Quantization | Format | None] = None,
        values_in_keys: ByLayer[bool] = False,
        window_left: ByLayer[int | None] = None,
        max_rollback: int = 0,
        max_batch: int = 64,
        max_length: int | None = None,
    ) -> None:
        self.layers, self.page_size = checks.integer("layers", layers, 1), checks.integer("page_size", page_size, 1)
        options = (pages, window_left, kv_heads, head_dim, value_dim, key_format, value_format, values_in_keys)
        kinds = _layers.kinds_of(self.layers, dict(zip(_layers.LayerKind._fields, options, strict=True)))
        pages_by_window = {kind.window_left: kind.pages for kind in kinds}
        self.pages = min(pages_by_window.values())
        most_slots = checks.integer("pages * page_size", max(pages_by_window.values()) * self.page_size, 1, MAX_LENGTH)
        self._capacity = pages_by_window.get(None, math.inf) * self.page_size  # of one sequence
        if max_length is None and None not in pages_by_window:
            raise ValueError("every layer has a window, so pages do not bound a sequence's length: give max_length")
        self.max_length = checks.integer(
            "max_length", self._capacity if max_length is None else max_length, 1, MAX_LENGTH
        )
        self.max_batch = checks.integer("max_batch", max_batch, 1)
        self.max_rollback = checks.integer("max_rollback", max_rollback, 0)
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        check_float_dtype("dtype", self.dtype)
        self.device = torch.empty(0, device=device).device

        self._lock = threading.RLock()
        windows = [kind.window_left for kind in kinds]
        pools = [Pool(count, window, windows.index(window)) for window, count in pages_by_window.items()]
        self._pool_of = tuple(map(list(pages_by_window).index, windows))
        self._ledger = Ledger(pools, self.page_size, self.max_rollback)
        self._max_tokens = 2 * most_slots + self.max_batch  # leaves room to pad any step to a power of two
        limits = self.max_batch, self.max_length, self._max_tokens
        with torch.inference_mode(False):  # or they could be changed only in inference mode
            self._tables = [Tables(pool.window, self.page_size, *limits, self.device) for pool in pools]
            self._layers = _layers.allocate(kinds, self.page_size, self.dtype, self.device)
        # Each kind of layer once, with its pool.
        self._kinds = [(self._pool_of[n], layer.stores) for n, layer in enumerate(self._layers) if layer.place == 0]

    def __getitem__(self, layer: int) -> tuple[Cache, Cache]:
        """A layer's keys and values for attention, [pages, page_size, kv_heads, dim] each."""
        held = self._layers[layer_index(layer, self.layers)]
        return held.keys, held.values

    __iter__ = None  # Python would otherwise iterate by `__getitem__`, and a loop might be meant for the sequences

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with self._lock:
            memo[id(self._lock)] = threading.RLock()
            return super().__deepcopy__(memo)

    def __repr__(self) -> str:
        with self._lock:
            pools = zip(self._ledger.pools, self._ledger.free_pages(), strict=True)
        free = " and ".join(f"{count} of {pool.pages}" for pool, count in pools)
        return (
            f"PagedKVCache({self.layers} layers on {self.device}, {len(self.sequences)} sequences, "
            f"{free} pages of {self.page_size} free)"
        )

    @property
    @_exclusive
    def free_pages(self) -> int:
        """The pages that the next `reserve` can take in the layer that has fewest."""
        return min(self._ledger.free_pages())

    @_exclusive
    def free_pages_in(self, layer: int) -> int:
        """The pages that the next `reserve` can take in this layer, with those that it will first give back."""
        return self._ledger.free_pages()[self._pool_of[self._layer(layer)]]

    @property
    def sequences(self) -> list[int]:
        """The ids of the sequences that have not been freed."""
        return list(self._ledger.sequences)

    @property
    def nbytes(self) -> int:
        """The memory of the pages, with their scales."""
        return sum(tensor.nbytes for _, stores in self._kinds for store in stores.values() for tensor in store.paged)

    def length(self, sequence: int) -> int:
        """How many tokens a sequence has, including those that were reserved and those behind a window."""
        return self._ledger[sequence].length

    @_exclusive
    def allocate(self) -> int:
        """Starts an empty sequence, and returns its id. Ids are never reused."""
        return self._ledger.allocate()

    @_exclusive
    def fork(self, sequence: int, length: int | None = None) -> int:
        """Starts a sequence that shares the first `length` tokens of another, by default all. It takes no page."""
        return self._ledger.fork(sequence, length)

    @_exclusive
    def truncate(self, sequence: int, length: int) -> None:
        """Forgets the tokens from position `length` on. A window must still hold what the next token will see."""
        self._ledger.truncate(sequence, length)

    @_exclusive
    def free(self, sequence: int) -> None:
        """Ends a sequence. Each of its pages is free once no other holds it."""
        self._ledger.remove(sequence)

    @_exclusive
    def reserve(
        self, new_tokens: Mapping[int, int], *, pad_sequences: int | None = None, pad_tokens: int | None = None
    ) -> Step:
        """Lengthens sequences, and describes the forward pass that must then `append` their tokens in every layer.

        Until a token is appended, it reads as NaN. Steps of the same padded sizes have their tensors at the same
        addresses, so one CUDA graph serves them all. Every sequence first gives back the pages behind its windows.

        Args:
            new_tokens: How many tokens each sequence gets. They are packed in the order of this dictionary.
            pad_sequences, pad_tokens: Pad the step to so many sequences and tokens.

        Raises:
            OutOfPages: If there is no room. Nothing has changed then.
        """
        counts, pad_sequences = self._counts("new_tokens", new_tokens, pad_sequences)
        for sequence, count in counts.items():
            if self.max_length < (length := self._ledger[sequence].length + count) <= self._capacity:
                raise ValueError(f"sequence {sequence} would have {length} tokens, but max_length is {self.max_length}")
        tokens = rows = sum(counts.values())
        if pad_tokens is not None:
            rows = checks.integer("pad_tokens", pad_tokens, tokens, max(tokens, self._max_tokens))
        self._check_appended(counts)
        plan = self._ledger.plan(counts)
        batches = self._batches(plan.growth.holdings.values(), counts, pad_sequences)
        self._end_step()  # which may still read the pages behind its windows
        self._ledger.slide(plan)
        try:
            steps = tuple(tables.step(batch, rows) for tables, batch in batches)
            # This touches only slots that no sequence holds yet, so until the growth a failure leaves nothing behind.
            for pool, stores in self._kinds:
                self._prepare(stores.values(), plan.copies[pool], steps[pool].slots[:tokens].long())
            step = steps[0]
            if len(steps) > 1:
                step = HybridStep(positions=step.positions, steps=steps, step_of_layer=self._pool_of)  # type: ignore[call-arg]
            self._ledger.apply(plan.growth)
        except BaseException:
            self._end_step()  # or a graph could still write by it
            raise
        return step

    @_exclusive
    def prefix_mask(self, queries: Mapping[int, int], *, pad_sequences: int | None = None) -> SequenceMask:
        """Lets so many queries of each sequence see all of it, for `tree_attention`. It ends the current step."""
        if any(tables.window is not None for tables in self._tables):
            raise ValueError("what a draft sees of a window depends on its depth: use prefix_masks(sequences, tree)")
        [(tables, batch)] = self._begin_prefix("queries", queries, pad_sequences)
        return tables.prefix_mask(batch)

    @_exclusive
    def prefix_masks(
        self, sequences: Sequence[int], tree: TreeAttnMetadata, *, pad_sequences: int | None = None
    ) -> list[AttentionBias]:
        """Each layer's prefix mask, with its window, for one `tree` of drafts on each sequence. It ends the step.

        The tree must be on the cache's device, and no deeper than any `window_left`. With `pad_sequences` the masks
        keep their addresses, and the query must hold that many trees. A windowed layer's mask includes a bool tensor,
        and counts its keys from the first page in the window.
        """
        if not isinstance(tree, TreeAttnMetadata):
            raise ValueError(f"tree must be a TreeAttnMetadata, not {type(tree).__name__}")
        depths, deepest = tree.tree_seq_position_ids, max(tree.path_lengths) - 1
        check_device("tree", depths, self.device)
        for pool in self._ledger.pools:
            if pool.window is not None and deepest > pool.window:  # its own bias would show a draft too many ancestors
                raise ValueError(f"tree is {deepest} deep, but layer {pool.layer} has window_left={pool.window}")
        listed = checks.integers("sequences", sequences, self.max_batch)
        if len(queries := dict.fromkeys(listed, len(depths))) < len(listed):
            raise ValueError(f"sequences must differ, not be {listed}")
        batches = self._begin_prefix("sequences", queries, pad_sequences)
        masks = [tables.tree_mask(batch, depths) for tables, batch in batches]
        return [masks[pool] for pool in self._pool_of]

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
        """Stores a step's tokens, [1, tokens, kv_heads, dim], by `write_kv`. Returns any `query` with RoPE applied."""
        keys, values, stores, place = self._layers[layer := self._layer(layer)]
        if not isinstance(step, Step):
            raise ValueError(f"step must be the Step that reserve() returned, not {type(step).__name__}")
        if is_exporting():
            raise ValueError(
                "an exported append() would write to the program's own copy of the pages: "
                "pass cache[layer] and the step as inputs, and call write_kv"
            )
        step, current = step[layer], self._tables[self._pool_of[layer]].current
        # Compiled code guards on whether the two are one tensor, which is so at every step.
        if current is None or step.slots is not current.slots:
            raise ValueError(
                "step is not this cache's current one: it is another cache's or another layer's, or a later reserve() "
                "or prefix_mask() has ended it"
            )
        if (tokens := count_tokens(key)) != step.slots.shape[0]:
            raise ValueError(f"key has {tokens} tokens, but the step has {step.slots.shape[0]}")
        for name, store in stores.items():
            if place in store.uncalibrated:
                raise RuntimeError(f"layer {layer} has no {name} scales yet: call calibrate() or load_state_dict()")
        if "value" not in stores and value is not None:
            raise ValueError("value must be None, since the layer has values_in_keys=True")
        value_cache = values if "value" in stores else None
        positions = None if rope is None else step.positions
        return write_kv(key, value, keys, value_cache, step.slots, query=query, rope=rope, positions=positions, out=out)

    @_exclusive
    def gather(self, layer: int, sequence: int) -> tuple[Tensor, Tensor]:
        """A copy of a sequence's keys and values, [length, kv_heads, dim] each, in the cache's `dtype`.

        A layer with a window has only the last tokens: those that it has not given back.
        """
        lost_writes.raise_pending()
        holding, layer = self._ledger[sequence], self._layer(layer)
        keys, values, stores, place = self._layers[layer]
        held = holding.pages[self._pool_of[layer]]
        tokens = holding.length - self._ledger.first_held(holding.length, held)
        pages = upload(held or [0], self.device)

        def read(cache: Cache, store: Store) -> Tensor:
            if not isinstance(cache, QuantizedKV):
                return cache[pages].flatten(0, 1)[:tokens]
            rows = cache.map_rows(lambda rows: rows[pages]).dequantize(self.dtype).flatten(0, 1)[:tokens]
            if store.pattern is not None:
                slots = pages[:, None] * self.page_size + torch.arange(self.page_size, device=self.device)
                rows.masked_fill_(store.holds_pattern(slots.flatten()[:tokens], place)[:, None, None], torch.nan)
            return rows

        return read(keys, stores["key"]), read(values, stores.get("value", stores["key"]))

    @_exclusive
    def calibrate(self, layer: int, key: Tensor, value: Tensor | None, *, headroom: float = 1.0) -> None:
        """Widens a layer's fixed scales to cover `headroom` times these samples, [..., kv_heads, dim].

        The keys must be as they will be stored, after RoPE, as `gather` on an unquantized cache returns them. Samples
        of zeros give a scale that can hold only zeros. The cache must be empty. This waits for the device.
        """
        layer, headroom = self._layer(layer), checks.positive("headroom", headroom)
        samples, (_, _, stores, place) = {"key": key, "value": value}, self._layers[layer]
        widened = {store: store.widened(name, layer, place, samples[name], headroom) for name, store in stores.items()}
        self._set_calibrations({store: scales for store, scales in widened.items() if scales is not None})

    def state_dict(self) -> dict[str, Any]:
        """The formats and the calibrated scales, without the tokens. `torch.save` can write it."""
        return _state.state_of(self._layers)

    @_exclusive
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the scales of a cache with the same layers, heads and formats; or raises, and changes nothing."""
        self._set_calibrations(_state.calibrations_in(state, self._layers))

    def _set_calibrations(self, calibrations: Mapping[Store, Tensor]) -> None:
        if calibrations and (used := self._ledger.used_pages()):
            raise RuntimeError(f"new scales would change the tokens in {used} pages: free their sequences first")
        if calibrations:
            set_calibrations(calibrations)

    def _prepare(self, stores: Collection[Store], copies: list[Copy], slots: Tensor) -> None:
        if copies:
            sources, targets = (upload(pages, self.device) for pages in zip(*copies, strict=True))
            for store in stores:
                store.copy_pages(sources, targets)
        for store in stores:
            store.blank(slots)

    def _check_appended(self, sequences: Collection[int]) -> None:
        """Where neither keys nor values can be NaN, attention would not show a token that never came."""
        for pool, stores in self._kinds:
            if any(store.pattern is None for store in stores.values()):
                continue
            # A layer takes all of a step's tokens or none, so the last speaks for them.
            size, holdings = self.page_size, map(self._ledger.__getitem__, sequences)
            lasts = [pages[pool][-1] * size + (length - 1) % size for length, pages in holdings if pages[pool]]
            slots = upload(lasts, self.device)
            blanks = (store.holds_pattern(slots, slice(None)) for store in stores.values())
            blank = functools.reduce(torch.logical_and, blanks)
            for place in set[int]().union(*(store.uncalibrated for store in stores.values())):
                blank[place].zero_()  # such a layer is not in use
            lost_writes.report(lost_writes.Cause.NOT_APPENDED, blank)

    def _begin_prefix(
        self, name: str, queries: Mapping[int, int], pad_sequences: int | None
    ) -> list[tuple[Tables, Batch]]:
        counts, pad_sequences = self._counts(name, queries, pad_sequences)
        holdings = [self._ledger[sequence] for sequence in counts]
        self._check_appended(counts)
        self._end_step()
        return self._batches(holdings, counts, pad_sequences)

    def _batches(
        self, holdings: Collection[Holding], counts: Mapping[int, int], pad_sequences: int | None
    ) -> list[tuple[Tables, Batch]]:
        lengths, queries = [length for length, _ in holdings], list(counts.values())
        return [
            (tables, Batch([pages[pool] for _, pages in holdings], lengths, queries, pad_sequences))
            for pool, tables in enumerate(self._tables)
        ]

    def _end_step(self) -> None:
        for tables in self._tables:
            tables.end()

    def _layer(self, layer: int) -> int:
        return checks.integer("layer", layer, 0, self.layers - 1)

    def _counts(
        self, name: str, counts: Mapping[int, int], pad_sequences: int | None
    ) -> tuple[dict[int, int], int | None]:
        """Checks both arguments."""
        lost_writes.raise_pending()
        if not isinstance(counts, Mapping):
            raise ValueError(f"{name} must be a dictionary from sequences to counts, not {type(counts).__name__}")
        if len(counts) > self.max_batch:
            raise ValueError(f"{name} has {len(counts)} sequences, but max_batch is {self.max_batch}")
        checked = dict(counts)
        for sequence, count in checked.items():
            if type(count) is not int or not 0 <= count <= MAX_LENGTH:  # to name each entry would cost more than this
                checked[sequence] = checks.integer(f"{name}[{sequence!r}]", count, 0, MAX_LENGTH)
        if pad_sequences is None:
            return checked, None
        return checked, checks.integer("pad_sequences", pad_sequences, len(checked), self.max_batch)
