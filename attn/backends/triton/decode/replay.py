"""Repeats a call's launches on other tensors of the same layout, as every layer of a model does.

Building a kernel's records, and Triton's sorting through them, take the host far longer than decoding takes the GPU.
"""

import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.backends.triton.common.launch import dot_precision, launch_target
from attn.core.memo import Memo
from attn.core.problem import Outputs, Problem


class Launch(NamedTuple):
    compiled: Any  # what Triton returned; None from its interpreter
    programs: int
    arguments: tuple[Any, ...]


class _Address:
    """Stands for a tensor among a kernel's arguments, so that no recording keeps one alive."""

    __slots__ = ("value",)
    value: int

    def data_ptr(self) -> int:
        return self.value


class _Recording:
    def __init__(self, launches: list[Launch], addresses: list[int], scratch: Tensor) -> None:
        self._scratch_size = scratch.numel()
        self._slots = [_Address() for _ in range(len(addresses) + 1)]
        self._lock = threading.Lock()
        slots = dict(zip([*addresses, scratch.data_ptr()], self._slots, strict=True))

        def blanked(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(blanked, argument))
            return slots[argument.data_ptr()] if isinstance(argument, Tensor) else argument

        self._launches = [(compiled[programs, 1, 1], blanked(arguments)) for compiled, programs, arguments in launches]

    def run(self, addresses: list[int], query: Tensor) -> None:
        scratch = query.new_empty(self._scratch_size, dtype=torch.float32)
        with self._lock:
            for slot, address in zip(self._slots, [*addresses, scratch.data_ptr()], strict=True):
                slot.value = address
            for launch, arguments in self._launches:
                launch(*arguments)


_recordings: Memo[_Recording] = Memo(256)


class Repeat:
    """One call, and all that its launches depend on besides addresses."""

    def __init__(self, problem: Problem, outputs: Outputs, *options: Hashable) -> None:
        self._query = query = problem.query
        fields: Iterable[Any] = (
            *problem[:3],
            *problem.mask,
            *(problem.key_coefficients or (None, None)),
            *(problem.value_coefficients or (None, None)),
            *(problem.scale, problem.softcap, problem.sinks, problem.spare_sms, problem.batch_invariant),
            *outputs,
        )
        self._addresses: list[int] = []
        signature: list[Hashable] = [query.device, options]
        for field in fields:
            if isinstance(field, Tensor):
                address = field.data_ptr()
                self._addresses.append(address)
                # The index says which tensors start at the same place.
                field = field.shape, field.stride(), field.dtype, address & 15, self._addresses.index(address)
            signature.append(field)
        if query.dtype is torch.float32:
            signature.append(dot_precision(query.dtype, launch_target(query.device)))
        self._signature = tuple(signature)

    def replay(self) -> bool:
        """Launches the call if it has been recorded."""
        recording = _recordings.get(self._signature)
        if recording is not None:
            recording.run(self._addresses, self._query)
        return recording is not None

    def record(self, launches: list[Launch], scratch: Tensor) -> None:
        if launches[0].compiled is not None:
            _recordings.remember(self._signature, _Recording(launches, self._addresses, scratch))
