"""Lines that time the host's side of small calls, with new tensors or a longer cache each time, as programs have."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attn
from attn import dispatch
from benchmarks import hardware
from benchmarks.check import checked_difference
from benchmarks.meters import HostClock, median_seconds
from benchmarks.race import in_turn
from benchmarks.records import AUTO, Figure, Line, Options, Row

# cuDNN plans anew for each length, which would make SDPA look slow.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
HEAD_DIM = 128
FIRST_LENGTH = 1000

Normal = Callable[..., Tensor]
Operands = tuple[Tensor, ...]  # Q, K and V as [B, M, H, K], and for a training step the output's gradient


def new_addresses(normal: Normal, steps: int, tensors: int = 3) -> list[Operands]:
    pool = normal(steps + tensors, 1, 128, 4, HEAD_DIM).unbind()
    return [pool[step : step + tensors] for step in range(steps)]


def same_tensors(normal: Normal, steps: int) -> list[Operands]:
    """The easy case, to hold the others against."""
    return new_addresses(normal, 1)


def growing_cache(normal: Normal, steps: int) -> list[Operands]:
    key, value = normal(2, 1, FIRST_LENGTH + steps, 8, HEAD_DIM)
    queries = enumerate(normal(steps, 1, 1, 32, HEAD_DIM), FIRST_LENGTH)
    return [(query, key[:, :length], value[:, :length]) for length, query in queries]


def growing_head_major_cache(normal: Normal, steps: int) -> list[Operands]:
    """As `torch.cat` leaves it: contiguous [B, H, M, K], so that its strides grow too."""
    return [
        (query, *(each.view(1, 8, -1, HEAD_DIM).transpose(1, 2) for each in cache))
        for query, *cache in growing_cache(normal, steps)
    ]


def _differentiated(attend: Callable[..., Tensor], *operands: Tensor) -> Operands:
    return torch.autograd.grad(attend(*operands[:3]), operands[:3], operands[3])


@dataclass(frozen=True)
class HostLine(Line):
    """Each call takes the next operands. They are made beforehand, in each candidate's own layout."""

    name: str
    operands: Callable[[Normal, int], list[Operands]]
    steps: int = 3000
    device: str = "cuda"

    def calls(self, candidate: str, operands: list[Operands]) -> list[Callable[[], Tensor | Operands]]:
        attend = partial(attn.memory_efficient_attention, op=None if candidate == AUTO else candidate)
        if candidate == "sdpa":
            query, key = operands[0][:2]
            attend = partial(scaled_dot_product_attention, enable_gqa=query.shape[2] != key.shape[2])
            operands = [tuple(each.transpose(1, 2) for each in step) for step in operands]
        if len(operands[0]) == 3:
            return [partial(attend, *step) for step in operands]
        leaves = ([each.detach().requires_grad_() for each in step[:3]] for step in operands)
        return [partial(_differentiated, attend, *own, step[3]) for own, step in zip(leaves, operands, strict=True)]

    def measure(self, options: Options) -> Iterator[Row]:
        dtype = hardware.runnable(torch.bfloat16, self.device)
        operands = self.operands(partial(torch.randn, dtype=dtype, device=self.device), self.steps)
        calls = {name: self.calls(name, operands) for name in ("sdpa", *(options.backends or [AUTO]))}
        figures = {name: Figure() for name in calls}
        with sdpa_kernel(WITHOUT_CUDNN):
            for name in options.backends or [AUTO]:
                figures[name] = _checked(calls[name], calls["sdpa"])
            clocks = {name: HostClock(in_turn(own)) for name, own in calls.items()}
            for name, seconds in median_seconds(clocks, options.seconds).items():
                figures[name].value = seconds * 1e6
        peers = {"sdpa": figures.pop("sdpa")}
        yield from (Row(self.name, "until a call returns", "us", name, own, peers) for name, own in figures.items())


def _checked(ours: list[Callable], theirs: list[Callable]) -> Figure:
    """Compares steps from all along the way, which also compiles what they need."""
    differences = []
    with dispatch.recording() as launches:
        for step in range(len(ours) - 1, -1, -max(1, len(ours) // 16)):
            found, expected = (torch.stack(x) if isinstance(x, tuple) else x for x in (ours[step](), theirs[step]()))
            differences.append(checked_difference(f"step {step}", found, expected.transpose(-3, -2)))
    kernel = "+".join(dict.fromkeys(launch.implementation for launch in launches))
    return Figure(kernel=kernel, errors={"from sdpa": max(differences)})


LINES = [
    HostLine("host-repeated", same_tensors),
    HostLine("host-address", new_addresses),
    HostLine("host-length", growing_cache),
    HostLine("host-head-major", growing_head_major_cache),
    HostLine("host-train", partial(new_addresses, tensors=4)),
]
