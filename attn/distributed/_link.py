"""`Link`: this rank's place in a process group, and every transfer that it takes part in."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"
Tensors = tuple[Tensor, ...]

_connected: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Shift(NamedTuple):
    """Sends tensors `distance` ranks ahead, and receives their like, with `incoming_rows`, from as far behind."""

    distance: int
    outgoing: Tensors
    incoming_rows: int

    def empty_incoming(self, device: torch.device) -> Tensors:
        return tuple(x.new_empty(x.shape[0], self.incoming_rows, *x.shape[2:], device=device) for x in self.outgoing)


class Link:
    def __init__(self, group: Group) -> None:
        self.group = _process_group(group)
        self.rank, self.ranks = dist.get_rank(self.group), dist.get_world_size(self.group)

    def connect(self, device: torch.device) -> None:
        """NCCL needs every rank in a group's first operation, and a shift leaves out those with nothing to move."""
        if self.group not in _connected:
            dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            _connected.add(self.group)

    def post(self, shifts: Sequence[Shift]) -> Callable[[], list[Tensors]]:
        """Starts the shifts. The function returned waits for them (on a GPU, the stream does) and gives what came."""
        if not shifts:
            return list
        home = shifts[0].outgoing[0].device
        # Gloo sends only from the host. The detour is slow, but lets several ranks share a GPU, as NCCL does not.
        carrier = torch.device("cpu") if self._backends().get(home.type) == "gloo" else home
        incoming = [shift.empty_incoming(carrier) for shift in shifts]
        operations = []
        for shift, buffers in zip(shifts, incoming, strict=True):
            ahead, behind = (self.rank + shift.distance) % self.ranks, (self.rank - shift.distance) % self.ranks
            for operation, tensors, peer in ((dist.isend, shift.outgoing, ahead), (dist.irecv, buffers, behind)):
                operations += [
                    dist.P2POp(operation, tensor.contiguous().to(carrier), group=self.group, group_peer=peer)
                    for tensor in tensors
                    if tensor.numel()
                ]
        works = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> list[Tensors]:
            for work in works:
                work.wait()
            arrived = [tuple(buffer.to(home) for buffer in buffers) for buffers in incoming]
            for held in (works, operations, incoming):  # or the buffers would live as long as this function
                held.clear()
            return arrived

        return wait

    def all_to_all(self, pieces: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> None:
        """Sends the views `pieces[r]` to rank r, and fills the views `incoming[r]` from it."""
        sent, sent_views, sent_sizes = _flat_like(pieces)
        for view, piece in sent_views:
            view.copy_(piece)
        received, received_views, received_sizes = _flat_like(incoming)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self.group)
        for view, piece in received_views:
            piece.copy_(view)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [tensor.new_empty(tensor.shape) for _ in range(self.ranks)]
        dist.all_gather(gathered, tensor.contiguous(), group=self.group)
        return gathered

    def device_for(self, tensor: Any) -> torch.device:
        """Where small messages about `tensor` travel. It may be a faulty argument, which they are to report."""
        served = list(self._backends())
        if isinstance(tensor, Tensor) and tensor.device.type in served:
            return tensor.device
        return torch.device("cuda" if "cuda" in served and torch.cuda.is_initialized() else served[0])

    def _backends(self) -> dict[str, str]:
        """By device type."""
        return dict(pair.split(":") for pair in dist.get_backend_config(self.group).split(","))


def _flat_like(groups: Sequence[Sequence[Tensor]]) -> tuple[Tensor, list[tuple[Tensor, Tensor]], list[int]]:
    """A flat buffer, a view of it beside each tensor, and the elements in each group."""
    tensors = [tensor for group in groups for tensor in group]
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    views = [(part.view(tensor.shape), tensor) for part, tensor in zip(flat.split(sizes), tensors, strict=True)]
    return flat, views, [sum(tensor.numel() for tensor in group) for group in groups]


def _process_group(group: Any) -> "dist.ProcessGroup":
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("attn.distributed needs a process group: call torch.distributed.init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be one dimension of a mesh, as in mesh['cp'], not all {group.ndim}")
        return group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be None, or a ProcessGroup or DeviceMesh that holds this rank, not {group!r}")
    return group
