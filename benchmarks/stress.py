"""The headline products through each interface, and on awkward inputs."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from torch.nn import functional

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row
from benchmarks.peers import each, gradients, torch_products
from benchmarks.products import scatter_product
from benchmarks.sweep import SIZES


@row("A @ X through each interface", 3, 3)
def interfaces(device: str) -> Iterator[Contest]:
    for size in ("tiny", "medium"):  # on a larger input the kernel hides the interface
        nodes, edges = SIZES[size]
        torch.compiler.reset()
        matrix, x = inputs.power_law(nodes, edges), torch.randn(nodes, 48, device=device)
        A, S, rivals = inputs.ours(matrix, device), peers.torch_csr(matrix, device), torch_products(matrix, x)
        compiled, wide = torch.compile(lambda A, x: A @ x, dynamic=False), x.T.contiguous()
        calls = {
            "operator": lambda: A @ x,
            "function": lambda: sparsa.spmm(A, x),
            "torch.matmul": lambda: torch.matmul(A, x),
        }
        yield from (Contest(f"{size}, {name}", call, rivals) for name, call in calls.items())
        indices, scatter = A.indices, torch.compile(scatter_product, dynamic=False)
        theirs = torch.compile(lambda S, x: S @ x)
        yield Contest(
            f"{size}, compiled",
            lambda: compiled(A, x),
            {"PyG compiled": lambda: scatter(indices, A.values, x, nodes), "torch compiled": lambda: theirs(S, x)},
        )
        yield Contest(
            f"{size}, F.linear",
            lambda: functional.linear(wide, A),
            {"torch": lambda: functional.linear(wide, S), "torch @": lambda: (S @ wide.T).T},
        )
        leaf, grad = x.clone().requires_grad_(), torch.randn_like(x)
        backward = {
            "torch": lambda: gradients(S @ leaf, [leaf], grad),
            "torch sum": lambda: gradients(torch.sparse.mm(S, leaf, "sum"), [leaf], grad),
        }
        yield Contest(f"{size}, autograd", lambda: gradients(A @ leaf, [leaf], grad), backward)
        items, passing = x.view(3, nodes, 16), lambda x: scatter_product(indices, A.values, x, nodes)
        mapped = {
            "torch loop": lambda: torch.stack([S @ item for item in items]),
            "PyG vmap": lambda: torch.vmap(passing)(items),
        }
        yield Contest(f"{size}, vmap", lambda: torch.vmap(lambda x: A @ x)(items), mapped)
        yield Contest(
            f"{size}, func.grad",
            lambda: torch.func.grad(lambda x: (A @ x).square().sum())(x),
            {"PyG": lambda: torch.func.grad(lambda x: passing(x).square().sum())(x)},
        )


def _awkward() -> dict[str, scipy.sparse.csr_array]:
    random, build = np.random.default_rng(inputs.SEED + 1), inputs.with_random_values
    return {
        "one giant row": build(np.zeros(500_000), np.arange(500_000), (100, 500_000)),
        "one giant column": build(np.arange(500_000), np.zeros(500_000), (500_000, 100)),
        "mostly empty rows": build(
            random.integers(500, size=20_000) * 1000, random.integers(5000, size=20_000), (500_000, 5000)
        ),
        "50% density": build(*(random.random((1000, 1000)) < 0.5).nonzero(), (1000, 1000)),
    }


@row("Awkward inputs", 3, 3)
def awkward(device: str) -> Iterator[Contest]:
    from torch_geometric.utils import softmax

    for name, matrix in _awkward().items():
        if matrix.nnz > inputs.LARGEST:
            continue
        A, (y, x) = inputs.ours(matrix, device), (torch.randn(size, 32, device=device) for size in matrix.shape)
        rivals, compressed = torch_products(matrix, x), peers.torch_layouts(matrix, device)
        coo = compressed["torch csr64"].to_sparse_coo()
        if "density" in name:
            dense = A.to_dense()
            rivals["dense"] = lambda: dense @ x
        yield Contest(f"{name}, @", lambda: A @ x, rivals, tolerance=1e-3)
        sampled = each(compressed, lambda S: torch.sparse.sampled_addmm(S, y, x.T, beta=0).values())
        yield Contest(f"{name}, sddmm", lambda: sparsa.sddmm(A.pattern, y, x.T).values, sampled)
        yield Contest(
            f"{name}, max", lambda: sparsa.spmm(A, x, "max"), each(compressed, lambda S: torch.sparse.mm(S, x, "max"))
        )
        yield Contest(
            f"{name}, softmax",
            lambda: A.softmax(1).values,
            {
                "torch": lambda: torch.sparse.softmax(coo, 1).values(),
                "PyG": lambda: softmax(coo.values(), coo.indices()[0], num_nodes=len(A)),
            },
            tolerance=1e-3,
        )
    yield from _other_types(inputs.power_law(*SIZES["medium"]), device)
    A, x = sparsa.random((10_000, 8, 8), 0.2, device=device), torch.randn(10_000, 8, 16, device=device)
    dense, whole = A.to_dense(), sparsa.block_diag(A.unbind()).to_torch(torch.sparse_csr)
    yield Contest(
        "10,000 tiny items, @", lambda: A @ x, {"dense": lambda: dense @ x, "torch": lambda: whole @ x.flatten(0, 1)}
    )
    yield Contest("10,000 tiny items, sparse @", lambda: (A @ A).to_dense(), {"dense": lambda: dense @ dense})


def _other_types(matrix: scipy.sparse.csr_array, device: str) -> Iterator[Contest]:
    nodes, layouts = matrix.shape[0], peers.torch_layouts(matrix, device, coo=True)
    for dtype in (torch.float64, torch.bfloat16, torch.complex64, torch.int64):
        A, x = (10 * inputs.ours(matrix, device)).to(dtype), (10 * torch.randn(nodes, 48, device=device)).to(dtype)
        theirs = {name: (10 * S).to(dtype) for name, S in layouts.items()}
        rivals = each(theirs, lambda S: torch.sparse.mm(S, x, "sum"), " sum") | each(theirs, lambda S: S @ x)
        yield Contest(str(dtype), lambda: A @ x, rivals, tolerance=0.02 if dtype == torch.bfloat16 else 1e-4)
    A, x = inputs.ours(matrix, device), torch.randn(nodes, 96, device=device)
    for name, view in (("every other column", x[:, ::2]), ("transposed", x.view(96, nodes).T)):
        yield Contest(f"X {name}", lambda: A @ view, torch_products(matrix, view))
    unsorted = sparsa.from_coo(*inputs.shuffled(matrix, device), matrix.shape)
    yield Contest("unsorted", lambda: unsorted @ x, torch_products(matrix, x))
    with inputs.wide_indices():
        wide = inputs.ours(matrix, device)
        yield Contest("64-bit indices", lambda: wide @ x, torch_products(matrix, x))
