"""`ShardedPattern` and `ShardedTensor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from sparsa.distributed import products
from sparsa.distributed.exchange import deliver
from sparsa.distributed.plan import Plan
from sparsa.distributed.ranks import check_operand, from_each_rank, local_rows, own_rows, sharded_by_row
from sparsa.entries import Sharded, checked_values
from sparsa.ops.multiply.products import refuse_hybrid
from sparsa.ops.operands import for_product
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.versions import FORMAT_VERSION, saved_fields


class ShardedPattern(Sharded):
    """Where the entries of a sharded matrix are. `sddmm` and `attention` take it as they take a `Pattern`.

    Attributes:
        local: This rank's rows, over all the columns.
        shape: The shape of the whole matrix.
        mesh: The ranks.
    """

    def __init__(self, local: Pattern, rows: int, mesh: DeviceMesh) -> None:
        self.local, self.shape, self.mesh = local, torch.Size((rows, local.shape[1])), mesh
        self._plan = Plan(local, mesh)

    @property
    def fetched_rows(self) -> int:
        """How many rows of a dense operand this rank receives in a product."""
        return len(self._plan.halo)

    def sddmm(self, X: DTensor, Y: DTensor) -> ShardedTensor:
        """`sparsa.sddmm`. `Y` is best sharded by column, as the transpose of a tensor sharded by row is."""
        x, y = local_rows(X, "X", self.shape[0], self.mesh), local_rows(Y, "Y", self.shape[1], self.mesh, dim=1)
        if x.ndim != 2 or x.shape[1:] != y.shape[1:]:
            raise ValueError(f"sddmm needs X (N, K) and Y (K, M), not {tuple(X.shape)} and {tuple(Y.shape)}")
        return ShardedTensor(self, products.sampled(self._plan, x, y))

    def attention(self, q: DTensor, k: DTensor, v: DTensor, **options: Any) -> DTensor:
        """`sparsa.attention`. A `bias` is for this rank's entries."""
        return self._attend(None, q, k, v, **options)

    def _attend(self, mask: Tensor | None, *operands: Any, bias: Tensor | None = None, **options: Any) -> DTensor:
        counts = *self.shape, self.shape[1]
        q, k, v = (local_rows(x, name, count, self.mesh) for x, name, count in zip(operands, "qkv", counts))
        if {q.ndim, k.ndim, v.ndim} != {3}:
            raise ValueError(f"q, k and v must be (rows, heads, width), not {[tuple(x.shape) for x in operands]}")
        bias = None if bias is None else checked_values(self.local, bias)
        out = products.attention(self._plan, mask, q, k, v, bias, **options)
        return sharded_by_row(out, self.shape[0], operands[0].device_mesh)

    def __repr__(self) -> str:
        return f"ShardedPattern(shape={tuple(self.shape)}, ranks={self.mesh.size()}, local={self.local})"


class ShardedTensor(Sharded):
    """A sparse matrix of which each rank holds some rows. Build one with `shard` or `from_local`.

    It takes part in `A @ X`, `A.T @ X`, `sddmm` and `attention`, whose dense operands and results are `DTensor`s.
    `torch.distributed.checkpoint` saves and loads it.

    Attributes:
        pattern: Where the entries are.
        values: The values of this rank's entries, as an ordinary tensor.
    """

    def __init__(self, pattern: ShardedPattern, values: Tensor) -> None:
        self.pattern, self.values = pattern, checked_values(pattern.local, values)

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""
        return torch.Size((*self.pattern.shape, *self.values.shape[1:]))

    @property
    def local(self) -> SparseTensor:
        """This rank's rows, over all the columns."""
        return SparseTensor(self.pattern.local, self.values)

    @property
    def T(self) -> _Transposed:
        """The transpose, for `A.T @ X`. No entry moves."""
        return _Transposed(self)

    def with_values(self, values: Tensor) -> ShardedTensor:
        """The same pattern and plan, with other values for this rank's entries."""
        return ShardedTensor(self.pattern, values)

    def _operand(self, X: Any, count: int) -> None:
        if self.values.ndim > 1:
            refuse_hybrid("@", "a product for each channel, or attention", self.local)
        check_operand(X, "X", count, self.pattern.mesh)
        if X.ndim > 2:
            raise ValueError(f"a sharded product takes a matrix or a vector, not shape {tuple(X.shape)}")

    def matmul(self, X: DTensor) -> DTensor:
        """`A @ X`, sharded by row. A replicated `X`, such as a weight matrix, needs no exchange."""
        self._operand(X, self.shape[1])
        if X.placements == (Replicate(),):
            # The backward pass of `redistribute` adds up the ranks' parts of the gradient.
            out = self.local @ X.redistribute(placements=X.placements).to_local(grad_placements=[Partial()])
        else:
            out = products.matmul(self.pattern._plan, self.values, local_rows(X, "X", self.shape[1], self.pattern.mesh))
        return sharded_by_row(out, self.shape[0], X.device_mesh)

    __matmul__ = matmul

    def sddmm(self, X: DTensor, Y: DTensor) -> ShardedTensor:
        """`sparsa.sddmm`."""
        refuse_hybrid("sddmm", "a product for each channel", self.local)
        return self.with_values(torch.mul(*for_product(self.values, self.pattern.sddmm(X, Y).values)))

    def attention(self, q: DTensor, k: DTensor, v: DTensor, **options: Any) -> DTensor:
        """`sparsa.attention`, with the values as its mask."""
        return self.pattern._attend(self.values, q, k, v, **options)

    def state_dict(self) -> dict[str, Any]:
        """All entries, spread evenly over the ranks: a form that does not depend on their number."""
        mesh, indices = self.pattern.mesh, self.pattern.local.indices
        indices[0] += own_rows(self.shape[0], mesh).start
        counts = from_each_rank(len(self.values), mesh)
        numbers = torch.arange(len(self.values), device=indices.device) + sum(counts[: mesh.get_local_rank()])
        arrays = deliver(numbers, sum(counts), mesh, indices.T, self.values.detach())
        entries = dict(zip(("indices", "values"), (sharded_by_row(array, sum(counts), mesh) for array in arrays)))
        return {"sparsa_header": torch.tensor([FORMAT_VERSION, *self.pattern.shape]), **entries}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the loaded entries. The values are written in place if their shape allows."""
        loaded = from_state(state, self.pattern.mesh)
        self.pattern = loaded.pattern
        if self.values.shape == loaded.values.shape:
            self.values.detach().copy_(loaded.values)
        else:
            self.values = loaded.values.requires_grad_(self.values.requires_grad)

    def __repr__(self) -> str:
        return f"ShardedTensor(shape={tuple(self.shape)}, ranks={self.pattern.mesh.size()}, local={self.local})"


class _Transposed(Sharded):
    def __init__(self, original: ShardedTensor) -> None:
        self.T, self.shape = original, torch.Size(original.shape[1::-1])

    def matmul(self, X: DTensor) -> DTensor:
        A = self.T
        A._operand(X, A.shape[0])
        out = products.transposed_matmul(A.pattern._plan, A.values, local_rows(X, "X", A.shape[0], A.pattern.mesh))
        return sharded_by_row(out, A.shape[1], X.device_mesh)

    __matmul__ = matmul


def from_entries(indices: Tensor, values: Tensor, shape: Sequence[int], mesh: DeviceMesh) -> ShardedTensor:
    """The matrix with the entries `(n, 2)` that the ranks hold between them, each moved to the owner of its row."""
    own, (indices, values) = (
        own_rows(shape[0], mesh),
        deliver(indices[:, 0], shape[0], mesh, indices, values),
    )
    indices[:, 0] -= own.start
    return ShardedTensor(ShardedPattern(Pattern(indices.T, (own.stop - own.start, shape[1])), shape[0], mesh), values)


def from_state(state: dict[str, Any], mesh: DeviceMesh) -> ShardedTensor:
    """The inverse of `state_dict`."""
    version, *shape = state["sparsa_header"].tolist()
    indices, values = (x.to_local() for x in saved_fields(state | {"version": version}, "indices", "values"))
    if any(from_each_rank(bool(((indices < 0) | (indices >= indices.new_tensor(shape))).any()), mesh)):
        raise IndexError(f"the checkpoint is damaged: an entry is outside shape {tuple(shape)}")
    return from_entries(indices, values, shape, mesh)
