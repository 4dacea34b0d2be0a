"""Compares results of any library's types, with no arithmetic of sparsa's."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
import torch
from torch import Tensor

import sparsa

BUCKETS, WEIGHTS = 4093, np.random.default_rng(0).standard_normal(65521)  # two primes


class Sketch(NamedTuple):
    """A random projection of a sparse result. It keeps distances, whatever the entries' order, repeats and zeros."""

    size: int
    sums: np.ndarray


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype.itemsize <= 2 else tensor).numpy(force=True)


def _sketch(coords: Any, values: np.ndarray, shape: tuple[int, ...]) -> Sketch:
    inside = math.prod(values.shape[1:])
    places = np.ravel_multi_index(tuple(np.asarray(axis, np.intp) for axis in coords), shape[: len(coords)])
    places = places if inside == 1 else (places[:, None] * inside + np.arange(inside)).ravel()
    terms = values.ravel() * WEIGHTS[places % len(WEIGHTS)]
    terms = terms.real + terms.imag * math.sqrt(2) if np.iscomplexobj(terms) else terms
    return Sketch(math.prod(shape), np.bincount(places % BUCKETS, terms, BUCKETS))


def digest(result: Any) -> Any:
    """An array for a dense result, a `Sketch` for a sparse one or a Matrix Market file, and a list for several."""
    if isinstance(result, (tuple, list)):
        return [digest(part) for part in result]
    if isinstance(result, Path):
        return digest(scipy.io.mmread(result))
    if isinstance(result, sparsa.SparseTensor):
        result = result.detach().with_blocksize(None)
        return _sketch(_array(result.indices), _array(result.values), tuple(result.shape))
    if isinstance(result, Tensor):
        if result.layout == torch.strided:
            return _array(result)
        result = result.detach().to_sparse_coo()
        return _sketch(_array(result._indices()), _array(result._values()), tuple(result.shape))
    if hasattr(result, "to_coo"):  # GraphBLAS
        *coords, values = result.to_coo(sort=False)
        return _sketch(coords, values, result.shape)
    result = result.tocoo() if scipy.sparse.issparse(result) else result
    if hasattr(result, "coords"):  # SciPy and pydata/sparse
        return _sketch(result.coords, result.data, result.shape)
    return np.asarray(result)


def _sketch_of(digested: Sketch | np.ndarray) -> Sketch:
    if isinstance(digested, Sketch):
        return digested
    flat = digested.ravel()
    return _sketch(flat.nonzero(), flat[flat != 0], flat.shape)


def relative_error(ours: Any, theirs: Any) -> float:
    """The norm of the difference of two digests, over the norm of the peer's. NaN counts as infinite."""
    if isinstance(ours, list):
        return max(relative_error(a, b) for a, b in zip(ours, theirs, strict=True))
    if ours.size != theirs.size:
        return math.inf
    if isinstance(ours, Sketch) or isinstance(theirs, Sketch):
        ours, theirs = _sketch_of(ours).sums, _sketch_of(theirs).sums
    ours, theirs = (torch.from_numpy(np.require(x, np.result_type(x, "f"), "CW").ravel()) for x in (ours, theirs))
    error = float((ours - theirs).norm()) / max(float(theirs.norm()), 1e-30)
    return math.inf if math.isnan(error) else error
