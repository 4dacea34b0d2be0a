"""Names from SciPy, torch, DGL and torch_sparse that sparsa lacks on purpose, and what to write instead."""

_NO_LAYOUT = "A itself, as no operation depends on a layout"
_OF_TENSORS = {
    "toarray todense A dense": "A.to_dense(), and then .numpy() for an array",
    "numpy tolist": "A.to_dense() first, or A.to_scipy()",
    "tocsr to_sparse_csr": f"{_NO_LAYOUT}; A.csr() gives the arrays, and A.to_scipy() or A.to_torch() a matrix",
    "tocsc to_sparse_csc": f"{_NO_LAYOUT}; A.csc() gives the arrays",
    "tocoo coo to_sparse to_sparse_coo": f"{_NO_LAYOUT}; A.indices and A.values are the arrays",
    "tolil todok": "A itself, which takes A[i, j] = v; but collect many entries and call sparsa.from_coo",
    "todia asformat format getformat layout": _NO_LAYOUT,
    "tobsr to_sparse_bsr": "A.with_blocksize((r, c))",
    "indptr crow_indices col_indices": "indptr, columns, values = A.csr()",
    "ccol_indices row_indices": "indptr, rows, values = A.csc()",
    "row col coords _indices": "row, col = A.indices",
    "data val": "A.values",
    "set_value set_value_": "A.with_values(values)",
    "getnnz _nnz": 'A.nnz, or A.reduce("count", dim)',
    "astype type asfptype": "A.to(dtype), with a dtype of torch",
    "copy": "A.clone()",
    "dot mm mv": "A @ x",
    "multiply": "A * B",
    "power": "A ** p",
    "H getH adjoint": "A.mH",
    "conjugate": "A.conj()",
    "getrow": "A[[i]]",
    "getcol": "A[:, [j]]",
    "get_shape sizes sparse_sizes": "A.shape",
    "get_diag": "A.diagonal().to_dense()",
    "setdiag set_diag fill_diag fill_diagonal_": "A = A.with_diagonal(values)",
    "remove_diag": "A = A.with_diagonal(0)",
    "eliminate_zeros": "A = A.drop_zeros()",
    "sum_duplicates sort_indices sorted_indices": "A = A.coalesce()",
    "has_canonical_format has_sorted_indices": "A.is_coalesced",
    "has_duplicate": "A.has_repeats()",
    "smax smin smean sprod": 'A.reduce("max", dim) and its like',
    "trace": "sparsa.linalg.trace(A)",
    "norm": "sparsa.linalg.norm(A)",
    "view": "A.reshape(shape)",
    "grad": "A.values.grad",
}
_OF_THE_PACKAGE = {
    "coo_array coo_matrix sparse_coo_tensor spmatrix": "sparsa.from_coo([row, col], values, shape)",
    "csr_array csr_matrix sparse_csr_tensor": "sparsa.from_csr(indptr, columns, values, shape), from_coo or from_dense",
    "csc_array csc_matrix sparse_csc_tensor": "sparsa.from_csc(indptr, rows, values, shape), from_coo or from_dense",
    "lil_array lil_matrix dok_array dok_matrix zeros": "sparsa.from_coo([[], []], shape=shape), and then A[i, j] = v",
    "diags_array spdiags dia_array dia_matrix": "sparsa.diags(diagonals, offsets, shape)",
    "identity eye_array": "sparsa.eye(n)",
    "rand random_array": "sparsa.random(shape, density)",
    "block_array": "sparsa.bmat(blocks)",
    "hstack": "sparsa.cat(items, 1)",
    "vstack": "sparsa.cat(items, 0)",
    "tril triu": "A.tril(k) or A.triu(k)",
    "where": "A.where(condition, other) or torch.where",
    "find": "A = A.coalesce().drop_zeros(), and then A.indices and A.values",
    "issparse isspmatrix": "isinstance(A, sparsa.SparseTensor)",
    "save save_npz mmwrite": "sparsa.write(path, A)",
    "load load_npz mmread": "sparsa.read(path)",
    "csgraph knn knn_graph radius radius_graph laplacian normalize": "sparsa.graph, as in sparsa.graph.knn(x, k)",
    "solve spsolve eigsh svds": "sparsa.linalg, as in sparsa.linalg.solve(A, b)",
}
_IN_LINALG = ["logdet", "trace", *(f"linalg_{name}" for name in "solve solve_triangular lstsq eigh svd norm".split())]
_HINTS = {
    owner: {name: hint for names, hint in hints.items() for name in names.split()}
    for owner, hints in {"SparseTensor": _OF_TENSORS, "sparsa": _OF_THE_PACKAGE}.items()
}


def refuse_if_known(owner: str, name: str) -> None:
    """Raise the error that gives our word for `name`, if we have one."""
    if name in _HINTS[owner]:
        raise AttributeError(f"{owner} has no attribute {name!r}: use {_HINTS[owner][name]}")


def instead_of_torchs(name: str) -> str:
    """What to do in the place of one of torch's functions that takes no sparse tensor."""
    ours = name.removeprefix("linalg_")
    return f"use sparsa.linalg.{ours}" if name in _IN_LINALG else "pass A.to_dense() or A.to_torch()"
