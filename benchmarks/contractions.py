"""General contractions and vmap, against JAX and pydata/sparse."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import sparsa
from benchmarks import inputs
from benchmarks.harness import Contest, row


@functools.cache
def _tensors() -> dict[str, sparsa.SparseTensor]:
    tensors = {path.name.split(".")[0]: sparsa.read(path).coalesce() for path in inputs.files("tensors/*.gz")}
    tensors["uniform"] = sparsa.random((64, 1000, 1000), 0.005)
    return {name: T.with_values(torch.randn(T.nnz)) for name, T in tensors.items() if T.nnz <= inputs.LARGEST}


def _cases() -> Iterator[tuple[str, str, Callable, sparsa.SparseTensor, list[torch.Tensor]]]:
    """A label, the work as an equation, our call, and its operands."""
    for name, T in _tensors().items():
        i, j, k = T.shape
        yield f"{name}, two modes with a vector each", "ijk,j,k->i", None, T, [torch.randn(j), torch.randn(k)]
        yield f"{name}, MTTKRP", "ijk,jr,kr->ir", None, T, [torch.randn(j, 16), torch.randn(k, 16)]
        if j * k < 1e7:
            numbers = ((1, 2), (0, 1)), ((), ())
            yield (
                f"{name}, two modes at once",
                "ijk,jkr->ir",
                lambda T, X: sparsa.dot_general(T, X, numbers),
                T,
                [torch.randn(j, k, 4)],
            )
        if i * (j + k) < 1e7:
            yield f"{name}, vmap of a product", "ijk,ikr->ijr", sparsa.vmap(torch.matmul), T, [torch.randn(i, k, 8)]
    for name, matrix in inputs.suite("graphs", largest=2.5e5):
        numbers = ((0,), (1,)), ((), ())
        A = inputs.ours(matrix, "cpu")
        yield (
            f"{name}, transposed",
            "ij,ri->jr",
            lambda A, X: sparsa.dot_general(A, X, numbers),
            A,
            [torch.randn(32, len(A))],
        )


def _contests(rivals: Callable[[str, sparsa.SparseTensor, list[np.ndarray]], dict]) -> Iterator[Contest]:
    for label, equation, call, T, dense in _cases():
        ours = (lambda: call(T, *dense)) if call else (lambda: sparsa.einsum(equation, T, *dense))
        yield Contest(label, ours, rivals(equation, T, [x.numpy() for x in dense]))


def _by_entries(equation: str, indices: Any, values: Any, dense: list, add: Callable) -> Any:
    """The work as a user would write it where the library's own would make the tensor dense."""
    for factor, index in zip(dense, indices[1:]):
        values = (values[:, None] if values.ndim < factor.ndim else values) * factor[index]
    return add(values, indices[0])


def _jax(equation: str, T: sparsa.SparseTensor, dense: list[np.ndarray]) -> dict:
    import jax
    from jax.experimental import sparse

    S, arrays = T.to_jax(), [jax.numpy.asarray(x) for x in dense]
    if len(dense) == 2:
        work = jax.jit(
            lambda S, *xs: _by_entries(
                equation, S.indices.T, S.data, xs, lambda v, i: jax.ops.segment_sum(v, i, len(T), True)
            )
        )
        return {"JAX gathers": lambda: work(S, *arrays).block_until_ready()}
    if equation == "ijk,ikr->ijr":
        padded = sparse.bcoo_update_layout(S, n_batch=1, on_inefficient=None)
        mapped = jax.jit(jax.vmap(lambda A, X: A @ X))

        @jax.jit
        def gathered(S: Any, X: Any) -> Any:
            (items, rows, cols), (count, height, _) = S.indices.T, S.shape
            return jax.ops.segment_sum(S.data[:, None] * X[items, cols], items * height + rows, count * height, True)

        return {
            "JAX vmap": lambda: mapped(padded, *arrays).block_until_ready(),
            "JAX gathers": lambda: gathered(S, *arrays).block_until_ready(),
        }
    work = jax.jit(sparse.sparsify(lambda S, X: jax.numpy.einsum(equation, S, X)))
    return {"JAX": lambda: work(S, *arrays).block_until_ready()}


def _pydata(equation: str, T: sparsa.SparseTensor, dense: list[np.ndarray]) -> dict:
    import sparse

    S = sparse.COO(T.indices.numpy(), T.values.numpy(), shape=tuple(T.shape), cache=True)
    if len(dense) == 2:
        first, second = dense if dense[0].ndim == 2 else [x[:, None] for x in dense]
        by_mode = sparse.COO(np.stack([S.coords[0], np.arange(S.nnz)]), S.data, shape=(len(T), S.nnz)).asformat(
            "gcxs", compressed_axes=(0,)
        )
        return {"pydata gathers": lambda: by_mode @ (first[S.coords[1]] * second[S.coords[2]])}
    layouts = {"pydata coo": S, "pydata gcxs": S.asformat("gcxs", compressed_axes=(0,))}
    if equation == "ijk,ikr->ijr":
        return {name: lambda A=A: sparse.matmul(A, dense[0]) for name, A in layouts.items()}
    axes = ((1, 2), (0, 1)) if T.ndim == 3 else ((0,), (1,))
    return {name: lambda A=A: sparse.tensordot(A, dense[0], axes) for name, A in layouts.items()}


@row("Contractions and vmap, against jitted JAX", 5, covers="dot_general einsum vmap")
def against_jax(device: str) -> Iterator[Contest]:
    return _contests(_jax) if device == "cpu" else iter(())


@row("Contractions and vmap, against pydata/sparse", 2)
def against_pydata(device: str) -> Iterator[Contest]:
    return _contests(_pydata) if device == "cpu" else iter(())


@row("A plain product as dot_general or einsum, against @", 0.9, 0.9)
def plain(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", largest=7e5):
        A, x = inputs.ours(matrix, device), torch.randn(matrix.shape[1], 64, device=device)
        yield Contest(
            f"{name}, dot_general", lambda: sparsa.dot_general(A, x, (((1,), (0,)), ((), ()))), {"@": lambda: A @ x}
        )
        yield Contest(f"{name}, einsum", lambda: sparsa.einsum("ij,jk->ik", A, x), {"@": lambda: A @ x})
