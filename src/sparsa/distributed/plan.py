"""What a rank needs from the others, worked out once for a pattern."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sparsa.distributed.exchange import route_to
from sparsa.distributed.ranks import own_rows, rows_per_rank
from sparsa.entries import wrap
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather, segment_sum
from sparsa.primitives.indices import index_map, true_positions
from sparsa.primitives.parts import part_sampled, part_spmm
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural


class Part:
    """Some of this rank's entries, on rows and columns of their own. Their values stay among all the others."""

    def __init__(self, rows: Tensor, cols: Tensor, shape: tuple[int, int], chosen: Tensor) -> None:
        coords = torch.stack([rows[chosen], cols[chosen], true_positions(chosen)])
        self._triples, self.shape = trusted_pattern(coords, (*shape, len(chosen))), shape
        self._coords, self.places = self._triples.raw_coords, self._triples.columns()[2]
        self._rows, self._cols, self._places = (self._triples.key((dim,)) for dim in range(3))

    def times(self, values: Tensor, x: Tensor) -> Tensor:
        """`part @ x`, given the values of all the entries."""
        return part_spmm(values, x, self._coords, self._rows, self._cols, self._places)

    def transposed_times(self, values: Tensor, x: Tensor) -> Tensor:
        """`part.T @ x`, given the values of all the entries."""
        return part_spmm(values, x, self._coords, self._cols, self._rows, self._places)

    def sampled(self, x: Tensor, y: Tensor) -> Tensor:
        """`x @ y.T` at the entries of this part."""
        return part_sampled(x, y, self._coords, self._rows, self._cols)

    def take(self, values: Tensor) -> Tensor:
        """This part's share of the values of all the entries."""
        return gather(values, self._coords, self._places)

    def spread(self, values: Tensor) -> Tensor:
        """The transpose of `take`: the other entries get zeros."""
        return segment_sum(values, self._coords, self._places)

    @cached_property
    @structural
    def pattern(self) -> Pattern:
        """Where this part's entries are."""
        return trusted_pattern(self._coords[:2].clone(), self.shape)

    def of(self, values: Tensor | None) -> SparseTensor | Pattern:
        """The tensor with its share of `values`, or else the pattern."""
        return self.pattern if values is None else wrap(self.pattern, self.take(values))


class Plan:
    """The columns that other ranks own are the *halo*, and the rows that refer to one are the *boundary*."""

    @structural
    def __init__(self, local: Pattern, mesh: DeviceMesh) -> None:
        self.local = local
        (rows, cols), self.own = local.columns(), own_rows(local.shape[1], mesh)
        self.owned, is_far = self.own.stop - self.own.start, self._is_far()
        self.halo, self.boundary = cols[is_far].unique(), rows[is_far].unique()
        requests = route_to(self.halo // rows_per_rank(local.shape[1], mesh.size()), mesh)
        self.route, wanted = requests.reversed(), requests.start(self.halo)() - self.own.start
        self.boundary_rows = index_map(self.boundary, local.shape[0], distinct=True)
        self.shared, places = wanted.unique(return_inverse=True)
        self.sent, self.returned = index_map(wanted, self.owned), index_map(places, len(self.shared))

    def _is_far(self) -> Tensor:
        cols = self.local.columns()[1]
        return (cols < self.own.start) | (cols >= self.own.stop)

    @structural
    def _split(self, by_rows: bool) -> tuple[Part, Part]:
        (rows, cols), is_far = self.local.columns(), self._is_far()
        is_late, offset = (torch.isin(rows, self.boundary), self.owned) if by_rows else (is_far, 0)
        cols = torch.where(is_far, torch.searchsorted(self.halo, cols) + offset, cols - self.own.start)
        late_shape = len(self.boundary), offset + len(self.halo)
        return (
            Part(rows, cols, (self.local.shape[0], self.owned), ~is_late),
            Part(torch.searchsorted(self.boundary, rows), cols, late_shape, is_late),
        )

    @cached_property
    def by_columns(self) -> tuple[Part, Part]:
        """The entries in this rank's own columns; and the others, as boundary × halo."""
        return self._split(by_rows=False)

    @cached_property
    def by_rows(self) -> tuple[Part, Part]:
        """The rows that need no halo; and the boundary, over the own columns and then the halo."""
        return self._split(by_rows=True)

    def fetch(self, x: Tensor) -> Callable[[], Tensor]:
        """Start fetching the halo of an operand whose own rows are `x`."""
        return self.route.start(gather(x, *self.sent))

    def at_boundary(self, x: Tensor) -> Tensor:
        """The rows of `x` that the boundary has."""
        return gather(x, *self.boundary_rows)

    def give_back(self, halo: Tensor) -> Callable[[], Tensor]:
        """The transpose of `fetch`. It gives the sum of what arrives for each of the rows `shared`."""
        wait = self.route.reversed().start(halo)
        return lambda: segment_sum(wait(), *self.returned)
