"""`count_backends`: where a block of code ran its attention."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from attn import dispatch


@dataclasses.dataclass
class _Tally:
    """Takes launches as a recording's list does, in memory that does not grow with them."""

    counts: Counter[tuple[str, str]]

    def __iadd__(self, launches: Iterable[dispatch.Launch]) -> "_Tally":
        self.counts.update((direction, backend) for direction, backend in launches)
        return self


@contextlib.contextmanager
def count_backends() -> Iterator[Counter[tuple[str, str]]]:
    """Counts the passes that any thread launches in the block, by ("forward" or "backward", backend).

    Compiled code counts too, but not the replay of a CUDA graph. A call that `sdpa_switch` leaves to torch counts
    as ("forward", "torch"), unless it is compiled.
    """
    with dispatch.recording(_Tally(counts := Counter[tuple[str, str]]())):
        yield counts
