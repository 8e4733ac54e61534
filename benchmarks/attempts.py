"""Whatever goes wrong with one candidate costs its figure and nothing else."""

import contextlib
import ctypes
from collections.abc import Iterator

from benchmarks.meters import synchronize
from benchmarks.records import Figure, Options

LABEL_BYTES = 256

# The attempt under way. A worker shares this memory with the runner, which reads it if the worker dies.
under_way = ctypes.create_string_buffer(LABEL_BYTES)


class Refused(Exception):
    """The candidate is not installed, or does not offer this call."""


class ContextLost(BaseException):
    """A kernel faulted, and this process can launch no more. No `except Exception` should go on from that."""


@contextlib.contextmanager
def recorded_in(figure: Figure) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        figure.refusal = str(refusal)
    except Exception as error:
        figure.failure = f"{type(error).__name__}: {error}"[:2000]
    try:
        synchronize()
    except RuntimeError as error:
        raise ContextLost(str(error)) from error
    under_way.value = b""


def announce(label: str, options: Options) -> None:
    """Names the attempt that begins, so that the line can be run again without it. Call it under `recorded_in`."""
    label = label.encode("ascii", "replace")[: LABEL_BYTES - 1].decode()
    if label in options.crashed:
        raise RuntimeError("it faulted, hung or ended its process")
    under_way.value = label.encode()
