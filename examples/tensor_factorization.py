"""A CP decomposition of a sparse tensor by alternating least squares. Unstored elements count as zeros."""

import argparse
import math
import string

import torch
from torch import Tensor
from tqdm import trange

import sparsa
from sparsa import SparseTensor


def generated(size: int = 500, rank: int = 8) -> SparseTensor:
    """A sum of outer products of sparse vectors."""
    return sparsa.einsum("ir,jr,kr->ijk", *(sparsa.random((size, rank), 0.04, dtype=torch.float64) for _ in range(3)))


def factorize(T: SparseTensor, rank: int, sweeps: int) -> tuple[list[Tensor], float]:
    """A `(size, rank)` factor for each dimension, and the fit: 1 less the relative error."""
    modes, energy = string.ascii_uppercase[: T.ndim], float((T * T).sum())
    factors = [torch.rand(size, rank, dtype=T.dtype, device=T.device) for size in T.shape]
    for _ in (progress := trange(sweeps, leave=False, disable=None)):
        for mode in range(T.ndim):
            others = [other for other in range(T.ndim) if other != mode]
            equation = ",".join([modes, *(modes[other] + "r" for other in others)]) + f"->{modes[mode]}r"
            projection = sparsa.einsum(equation, T, *(factors[other] for other in others))
            gram = math.prod(factors[other].T @ factors[other] for other in others)
            factors[mode] = projection @ torch.linalg.pinv(gram, hermitian=True)
        error = energy - 2 * (projection * factors[-1]).sum() + (gram * (factors[-1].T @ factors[-1])).sum()
        fit = 1 - math.sqrt(max(error.item(), 0) / energy)
        progress.set_postfix(fit=f"{fit:.4f}", refresh=False)
    return factors, fit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", metavar="FILE", help="a FROSTT tensor such as fb15k237.tns.gz; by default a generated one"
    )
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--sweeps", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    T = (sparsa.read(options.data) if options.data else generated()).to("cuda" if torch.cuda.is_available() else "cpu")
    _, fit = factorize(T.double().coalesce(), options.rank, options.sweeps)
    print(f"shape {tuple(T.shape)}, {T.nnz:,} entries, rank {options.rank}, fit: {fit:.4f}")
