"""`eigh` and `svd`."""

import numbers

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import check_sparse
from sparsa.linalg.eigen.gradient import Lowest
from sparsa.linalg.eigen.pencils import Gram, Hermitian, Pencil, tie_width
from sparsa.linalg.krylov.operators import diagonal_of
from sparsa.linalg.rectangles import scaled, times
from sparsa.linalg.shapes import check_matrices, check_square
from sparsa.linalg.systems import Systems
from sparsa.ops.mapping import Axis, broadcasting, on_matrix
from sparsa.ops.operation import operation
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced


def _checked_count(k: object, A: SparseTensor) -> int:
    if not isinstance(k, numbers.Integral) or isinstance(k, bool):
        raise TypeError(f"k must be a whole number, not {k!r}")
    if not 0 <= int(k) <= min(A.shape[-2:]):
        raise ValueError(f"k must be from 0 to {min(A.shape[-2:])} for shape {tuple(A.shape)}, not {k}")
    return int(k)


def _lowest(kind: type[Pencil], systems: list[Systems], count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    first = systems[0]
    if not count * first.items:
        nothing = first.values[:0]
        return nothing.real.reshape(first.items, count), nothing.reshape(first.items, first.size, count)
    tolerance = 1e-10 if dtype.to_real() == torch.float64 else 1e-6
    return Lowest.apply(kind([each.pattern for each in systems], count, tolerance), *(each.values for each in systems))


def _by_diagonal(systems: Systems, scales: Tensor) -> tuple[Systems, Tensor]:
    """Scaled again, so that a typical diagonal entry is near 1 even if a few are huge, as a penalty makes them."""
    if not systems.size:
        return systems, scales
    sizes = diagonal_of(systems._replace(values=systems.values.detach())).abs()
    least = torch.finfo(sizes.dtype).eps ** 2
    typical = sizes.where(sizes > least, torch.nan).nanmedian(1).values.nan_to_num(1, 1).log2().floor().exp2()
    each = typical[0] if systems.items == 1 else typical[systems.entry_items(), 0]
    return systems._replace(values=systems.values / each), scales * typical


def _map_eigh(axis: Axis, call: object, A: object, k: int, *, M: object = None, largest: bool = False) -> object:
    operands = [A] if M is None else [A, M]
    return broadcasting(*[2] * len(operands))(axis, lambda A, M=None: eigh(A, k, largest=largest, M=M), *operands)


@operation(_map_eigh)
@untraced
def eigh(A: SparseTensor, k: int, *, largest: bool = False, M: SparseTensor | None = None) -> tuple[Tensor, Tensor]:
    """The `k` lowest eigenvalues of a Hermitian matrix, and their vectors: `w, V` with `A @ V = M @ V * w`.

    As in `torch.linalg.eigh`, `w` is real, rising and `(..., k)`, and the columns of `V`, `(..., N, k)`, are
    orthonormal: here under `M`. A repeated eigenvalue comes as often as it is repeated.

    Args:
        A: `(..., N, N)`, with both triangles stored.
        k: How many, from 0 to `N`.
        largest: Give the `k` highest instead, still in rising order. Both ends are by signed value.
        M: `(..., N, N)`, Hermitian positive definite; by default the identity. Its batch broadcasts with that of `A`.

    Examples:
        >>> w, V = sparsa.linalg.eigh(sparsa.diag([3.0, -1, 2]), 2)
        >>> w.tolist(), V.abs().argmax(0).tolist()
        ([-1.0, 2.0], [1, 2])
    """
    check_square(A, "eigh")
    count, matrices = _checked_count(k, A), [A]
    if M is not None:
        check_sparse(A, M)
        check_square(M, "eigh")
        if M.shape[-1] != A.shape[-1]:
            raise ValueError(f"M must be of the size of A, but their shapes are {tuple(M.shape)} and {tuple(A.shape)}")
        matrices = [each.expand(*broadcast(A.shape, M.shape)) for each in (A, M)]
    dtype, batch = torch.promote_types(A.dtype, matrices[-1].dtype), matrices[0].shape[:-2]
    systems, scales = map(list, zip(*(_by_diagonal(*scaled(each, dtype, "eigh")) for each in matrices)))
    if largest:
        systems[0] = systems[0]._replace(values=-systems[0].values)
    w, V = _lowest(Hermitian, systems, count, dtype)
    w, V = (-w.flip(1), V.flip(2)) if largest else (w, V)
    w, V = (w * scales[0], V) if M is None else (w * (scales[0] / scales[1]), V * scales[1].rsqrt()[:, None])
    return w.reshape(*batch, count).to(dtype.to_real()), V.reshape(*batch, *V.shape[1:]).to(dtype)


def _with_derivatives_of(x: Tensor, value: Tensor) -> Tensor:
    return value + (x - x.detach())


@operation(on_matrix)
@untraced
def svd(A: SparseTensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest singular values and their vectors: `U, S, Vh` with `A @ Vh.mH = U * S`.

    As in `torch.linalg.svd`, `S` is falling and `(..., k)`, `U` is `(..., N, k)` and `Vh` is `(..., k, M)`.

    Args:
        A: `(..., N, M)`.
        k: How many, from 0 to `min(N, M)`.

    Examples:
        >>> sparsa.linalg.svd(sparsa.diag([3.0, -4, 2]), 2)[1].tolist()
        [4.0, 3.0]
    """
    check_matrices(A, "svd")
    count, is_wide, batch = _checked_count(k, A), A.shape[-1] > A.shape[-2], A.shape[:-2]
    systems, scales = scaled(A.mH if is_wide else A, A.dtype, "svd")
    w, V = _lowest(Gram, [systems], count, A.dtype)
    images = times(systems, V)
    U, S = images, w
    if w.numel():
        # QR gives the digits that squares lose, and orthonormal vectors for singular values of 0, which have no slope.
        U, R = torch.linalg.qr(images.detach())
        diagonal = R.diagonal(dim1=1, dim2=2)
        S, signs = diagonal.abs().cummin(1).values, diagonal.sgn()
        has_slope = tie_width(S)[:, 0] < S
        smooth = _with_derivatives_of(-w, S.square()).where(has_slope, 1).sqrt()
        U = _with_derivatives_of(images * (has_slope / smooth)[:, None], U * signs.where(signs != 0, 1)[:, None])
        S = _with_derivatives_of(smooth, S)
    U, V = (x.reshape(*batch, *x.shape[1:]).to(A.dtype) for x in ((V, U) if is_wide else (U, V)))
    return U, (S * scales).reshape(*batch, count).to(A.dtype.to_real()), V.mH
