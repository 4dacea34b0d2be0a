"""A differentiable all-to-all that runs while other work is done. Its gradient is the reverse exchange."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed.device_mesh import DeviceMesh

from sparsa.distributed.ranks import rows_per_rank
from sparsa.kernels.memory import packed


class Route(NamedTuple):
    """How many rows this rank sends to each rank, and receives from each."""

    sent: list[int]
    received: list[int]
    mesh: DeviceMesh  # not its group, which would then outlive `destroy_process_group`

    def reversed(self) -> Route:
        return Route(self.received, self.sent, self.mesh)

    def start(self, rows: Tensor) -> Callable[[], Tensor]:
        """Start sending `rows`. Call the result to wait for those that arrive."""
        transfer = _Transfer(self)
        token = _Start.apply(rows, transfer)
        return lambda: _Wait.apply(token, transfer)


def route_to(owners: Tensor, mesh: DeviceMesh) -> Route:
    """The route that sends row `n` to rank `owners[n]`. Owners are sorted."""
    sent = torch.bincount(owners, minlength=mesh.size())
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=mesh.get_group())
    return Route(sent.tolist(), received.tolist(), mesh)


class _Transfer:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.in_flight: list[tuple[Any, Tensor]] = []

    @cached_property
    def reverse(self) -> _Transfer:
        return _Transfer(self.route.reversed())


class _Start(Function):
    """Gives an empty token, so that autograd never holds rows that are still arriving."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer, (sent, received, mesh) = transfer, transfer.route
        out, size = rows.new_empty(sum(received), *rows.shape[1:]), math.prod(rows.shape[1:]) * rows.itemsize
        # As bytes, which suit every backend.
        buffers = [x.as_strided((x.numel(),), (1,)).view(torch.uint8) for x in (out, packed(rows))]
        splits = [[count * size for count in counts] for counts in (received, sent)]
        work = dist.all_to_all_single(buffers[0], buffers[1], splits[0], splits[1], mesh.get_group(), async_op=True)
        transfer.in_flight.append((work, out))
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        return _Wait.apply(token, ctx.transfer.reverse), None


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer, (work, out) = transfer, transfer.in_flight.pop()
        work.wait()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Start.apply(grad, ctx.transfer.reverse), None


def deliver(rows: Tensor, count: int, mesh: DeviceMesh, *arrays: Tensor) -> list[Tensor]:
    """Move element `n` of each array to the rank that owns row `rows[n]` of `count`, keeping their order."""
    owners, order = (rows // rows_per_rank(count, mesh.size())).sort(stable=True)
    route = route_to(owners, mesh)
    return [route.start(array[order])() for array in arrays]
