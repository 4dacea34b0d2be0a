"""The peers, each with whatever it can keep between calls."""

import ctypes
import functools
import glob
import sys
import weakref
from collections.abc import Callable
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from benchmarks import threads

Peers = dict[str, Callable[[], Any]]
pointer, ref = ctypes.c_void_p, ctypes.byref


def torch_csr(matrix: scipy.sparse.csr_array, device: str, index: torch.dtype = torch.int32) -> Tensor:
    indptr, cols, values = (
        torch.from_numpy(array).to(device) for array in (matrix.indptr, matrix.indices, matrix.data)
    )
    return torch.sparse_csr_tensor(indptr.to(index), cols.to(index), values, matrix.shape)


def torch_layouts(matrix: scipy.sparse.csr_array, device: str, coo: bool = False) -> dict[str, Tensor]:
    layouts = {"torch csr32": torch_csr(matrix, device), "torch csr64": torch_csr(matrix, device, torch.int64)}
    return layouts | {"torch coo": layouts["torch csr64"].to_sparse_coo().coalesce()} if coo else layouts


def each(layouts: dict[str, Any], call: Callable, suffix: str = "") -> Peers:
    return {name + suffix: functools.partial(call, matrix) for name, matrix in layouts.items()}


def torch_products(matrix: scipy.sparse.csr_array, x: Tensor) -> Peers:
    layouts = torch_layouts(matrix, x.device.type)
    return each(layouts, lambda A: A @ x) | each(layouts, lambda A: torch.sparse.mm(A, x, "sum"), " sum")


def compiled(function: Callable, *operands: Tensor) -> Callable:
    """`torch.compile(function)`, with one compilation for all lengths of `operands`. Their widths stay constants."""
    for x in operands:
        torch._dynamo.mark_dynamic(x, 1 if x.ndim == 2 and not x.is_floating_point() else 0)  # PyG's `edge_index`
    return torch.compile(function)


def gradients(out: Tensor, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """The result and the gradients, with those of sparse leaves as their values."""
    return out, *(g if g.layout == torch.strided else g.values() for g in torch.autograd.grad(out, inputs, grad))


def _succeed(status: int) -> None:
    if status:
        raise RuntimeError(f"the library returned status {status}")


class _Description(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("type", "mode", "diag")]


@functools.cache
def _mkl_library() -> ctypes.CDLL | None:
    paths = glob.glob(sys.prefix + "/lib/libmkl_rt.so*")
    if not paths:
        return None
    library = ctypes.CDLL(paths[0])
    threads.OTHER_POOLS.append(library.MKL_Set_Num_Threads)
    return library


def describe_mkl() -> str:
    """Its version, and the kernels that it chose."""
    if not (mkl := _mkl_library()):
        return "MKL is not installed, and is missing from the peers."

    class Version(ctypes.Structure):
        _fields_ = [("numbers", ctypes.c_int * 4), ("texts", ctypes.c_char_p * 4)]

    mkl.MKL_Get_Version(ref(version := Version()))
    return f"MKL {version.numbers[0]}, with its kernels for {version.texts[2].decode()}."


def _mkl(matrix: scipy.sparse.csr_array, x: Tensor) -> Peers:
    if not (mkl := _mkl_library()):
        return {}
    handle, real = pointer(), ctypes.c_float
    general, plain, row_major, indptr = _Description(20, 40, 50), 10, 101, matrix.indptr.ctypes.data
    arrays = map(pointer, (indptr, indptr + 4, matrix.indices.ctypes.data, matrix.data.ctypes.data))
    _succeed(mkl.mkl_sparse_s_create_csr(ref(handle), 0, *map(int, matrix.shape), *arrays))
    if x.ndim == 1:
        _succeed(mkl.mkl_sparse_set_mv_hint(handle, plain, general, 1000))
    else:
        _succeed(mkl.mkl_sparse_set_mm_hint(handle, plain, general, row_major, x.shape[1], 1000))
    _succeed(mkl.mkl_sparse_optimize(handle))
    one, zero, source, shape = real(1), real(0), pointer(x.data_ptr()), (matrix.shape[0], *x.shape[1:])

    width = shape[-1]

    def product() -> Tensor:
        target = pointer((out := torch.empty(shape)).data_ptr())
        if len(shape) == 1:
            _succeed(mkl.mkl_sparse_s_mv(plain, one, handle, general, source, zero, target))
        else:
            operands = source, width, width, zero, target, width
            _succeed(mkl.mkl_sparse_s_mm(plain, one, handle, general, row_major, *operands))
        return out

    weakref.finalize(product, mkl.mkl_sparse_destroy, handle)
    return {"MKL": product}


def _cusparse(matrix: scipy.sparse.csr_array, x: Tensor, algorithm: int) -> Callable[[], Tensor]:
    library, A, x = ctypes.CDLL("libcusparse.so.12"), torch_csr(matrix, "cuda"), x.view(len(x), -1)
    int32, float32, row_major = 2, 0, 2
    out, (handle, a, b, c), size = x.new_empty(A.shape[0], x.shape[1]), (pointer() for _ in range(4)), ctypes.c_size_t()
    arrays = [pointer(array.data_ptr()) for array in (A.crow_indices(), A.col_indices(), A.values())]
    _succeed(library.cusparseCreate(ref(handle)))
    _succeed(
        library.cusparseCreateCsr(
            ref(a), *map(ctypes.c_int64, (*A.shape, matrix.nnz)), *arrays, int32, int32, 0, float32
        )
    )
    for descriptor, dense in ((b, x), (c, out)):
        sizes = map(ctypes.c_int64, (*dense.shape, dense.shape[1]))
        _succeed(library.cusparseCreateDnMat(ref(descriptor), *sizes, pointer(dense.data_ptr()), float32, row_major))
    call = handle, 0, 0, ref(ctypes.c_float(1)), a, b, ref(ctypes.c_float(0)), c, float32, algorithm
    _succeed(library.cusparseSpMM_bufferSize(*call, ref(size)))
    buffer = x.new_empty(size.value + 1, dtype=torch.uint8)
    _succeed(library.cusparseSpMM_preprocess(*call, pointer(buffer.data_ptr())))

    def product(alive: Tensor = A) -> Tensor:
        _succeed(library.cusparseSpMM(*call, pointer(buffer.data_ptr())))
        return out

    return product


def vendor(matrix: scipy.sparse.csr_array, x: Tensor) -> Peers:
    """MKL or cuSPARSE called directly, with a kept plan."""
    if x.is_cuda:
        return {
            f"cuSPARSE {name}": _cusparse(matrix, x, number)
            for name, number in {"ALG1": 4, "ALG2": 6, "ALG3": 12}.items()
        }
    return _mkl(matrix, x)


@functools.cache
def scipy_io() -> Any:
    """Unlike the rest of SciPy, its Matrix Market code has threads."""
    import scipy.io

    threads.OTHER_POOLS.append(functools.partial(setattr, scipy.io._fast_matrix_market, "PARALLELISM"))
    return scipy.io


@functools.cache
def graphblas() -> Any:
    import graphblas

    graphblas.init("suitesparse", blocking=True)
    threads.OTHER_POOLS.append(functools.partial(graphblas.ss.config.__setitem__, "nthreads"))
    return graphblas


def sorted_graphblas(expression: Any, **options: Any) -> Any:
    result = expression.new(sort=True, **options)
    result.wait()
    return result
