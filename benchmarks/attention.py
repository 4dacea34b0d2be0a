"""Attention, products by channel, aggregation, pruned weights and blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row
from benchmarks.peers import each, gradients

HEADS, WIDTH = 4, 32


def _graphs(device: str, largest: float) -> Iterator[tuple[str, object, sparsa.SparseTensor]]:
    for name, matrix in inputs.suite("graphs", largest=3e7 if device == "cuda" else largest):
        yield name, matrix, inputs.ours(matrix, device)


def pyg_attention(rows: Tensor, cols: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from torch_geometric.utils import scatter, softmax

    scores = (q.index_select(0, rows) * k.index_select(0, cols)).sum(-1) * q.shape[-1] ** -0.5
    return scatter(softmax(scores, rows, num_nodes=len(q))[..., None] * v.index_select(0, cols), rows, 0, len(q))


def attention_operands(shape: tuple[int, int], device: str) -> list[Tensor]:
    return [torch.randn(size, HEADS, WIDTH, device=device, requires_grad=True) for size in (*shape, shape[1])]


@row("Attention in training, against compiled PyG", 8, 3, covers="attention", headline=True)
def attention(device: str) -> Iterator[Contest]:
    torch.compiler.reset()
    for name, _, A in _graphs(device, 1.1e6):
        qkv, edges = attention_operands(A.shape, device), [index.clone() for index in A.indices]
        grad, compiled = torch.randn_like(qkv[0]), peers.compiled(pyg_attention, *edges, *qkv)
        rivals = {"PyG compiled": lambda: gradients(compiled(*edges, *qkv), qkv, grad)}
        yield Contest(name, lambda: gradients(sparsa.attention(A.pattern, *qkv), qkv, grad), rivals)


def gat_layer_like(conv: torch.nn.Module) -> torch.nn.Module:
    """The example's layer with the weights of a `GATConv`. Its output has the heads last, not first."""
    from gat import GATLayer

    heads, width = conv.heads, conv.out_channels
    layer = GATLayer(conv.in_channels, width, heads)
    layer.weight.data = conv.lin.weight.data.T.unflatten(1, (heads, width)).mT.flatten(1).contiguous()
    layer.target.data, layer.source.data = conv.att_dst.data[0].T.contiguous(), conv.att_src.data[0].T.contiguous()
    return layer


@row("A GAT training step, against GATConv", 5, 2, covers="outer_sum")
def gat(device: str) -> Iterator[Contest]:
    from torch_geometric.nn import GATConv

    torch.compiler.reset()
    for name, _, A in _graphs(device, 1.1e5):
        x, edges, labels = (
            torch.randn(len(A), 64, device=device),
            A.indices.flip(0),
            torch.randint(8, (len(A),), device=device),
        )
        sizes = (64, WIDTH, HEADS), (HEADS * WIDTH, 8, 1)
        theirs = torch.nn.ModuleList(GATConv(*size, add_self_loops=False) for size in sizes).to(device)
        mine = torch.nn.ModuleList(gat_layer_like(conv) for conv in theirs).to(device)
        mine[1].weight.data = mine[1].weight.data.unflatten(0, (HEADS, WIDTH)).transpose(0, 1).flatten(0, 1)

        def stepper(layers: torch.nn.ModuleList, forward: object) -> object:
            optimizer = torch.optim.Adam(layers.parameters(), lr=0.0)  # so that each rival keeps the same loss

            def step() -> Tensor:
                optimizer.zero_grad()
                (loss := torch.nn.functional.cross_entropy(forward(), labels)).backward()
                optimizer.step()
                return loss

            return step

        def with_pyg(layers: torch.nn.ModuleList, x: Tensor, edges: Tensor) -> Tensor:
            return layers[1](layers[0](x, edges).relu(), edges)

        compiled = peers.compiled(with_pyg, x, edges)
        rivals = {
            "PyG": stepper(theirs, lambda: with_pyg(theirs, x, edges)),
            "PyG compiled": stepper(theirs, lambda: compiled(theirs, x, edges)),
        }
        yield Contest(name, stepper(mine, lambda: mine[1](A, mine[0](A, x).relu())), rivals)


@row("bspmm, bsddmm, softmax, max and mean", 3, 2, covers="bspmm bsddmm softmax spmm")
def by_channel(device: str) -> Iterator[Contest]:
    from torch_geometric.utils import scatter, softmax

    for name, matrix, A in _graphs(device, 4e5):
        (rows, cols), (n, m), S = A.indices, A.shape, peers.torch_csr(matrix, device)
        can_gather = device == "cuda" or A.nnz < 1e5  # beyond that, a vector for each entry is far behind
        H, x, y = (
            A.with_values(torch.randn(A.nnz, HEADS, device=device)),
            *(torch.randn(size, WIDTH, HEADS, device=device) for size in (m, n)),
        )
        heads = [
            torch.sparse_csr_tensor(S.crow_indices(), S.col_indices(), v.contiguous(), S.shape) for v in H.values.T
        ]
        xs, ys = ([t[..., h].contiguous() for h in range(HEADS)] for t in (x, y))
        looped = {"torch loop": lambda parts: torch.stack(parts, -1)}  # torch keeps each head apart, as suits it
        for label, ours, loop, gathered in (
            (
                "bspmm",
                lambda: sparsa.bspmm(H, x),
                lambda: [head @ part for head, part in zip(heads, xs)],
                lambda: scatter(H.values[:, None] * x.index_select(0, cols), rows, 0, n),
            ),
            (
                "bsddmm",
                lambda: sparsa.bsddmm(A.pattern, y, x.transpose(0, 1)).values,
                lambda: [torch.sparse.sampled_addmm(S, a, b.T, beta=0).values() for a, b in zip(ys, xs)],
                lambda: (y.index_select(0, rows) * x.index_select(0, cols)).sum(1),
            ),
        ):
            rivals = {"torch loop": loop} | ({"PyG": gathered} if can_gather else {})
            yield Contest(f"{name}, {label}", ours, rivals, comparable=looped)
        for label, scores in (("softmax", A), ("softmax by head", H)):
            coo, indptr = scores.to_torch(), S.crow_indices().long()
            yield Contest(
                f"{name}, {label}",
                lambda: scores.softmax(1).values,
                {
                    "PyG": lambda: softmax(scores.values, rows, num_nodes=n),
                    "PyG sorted": lambda: softmax(scores.values, ptr=indptr),
                    "torch": lambda: torch.sparse.softmax(coo, 1).values(),
                },
            )
        features = torch.randn(m, 64, device=device)
        for reduce in ("max", "mean"):
            rivals = each(peers.torch_layouts(matrix, device), lambda T: torch.sparse.mm(T, features, reduce))
            if can_gather:
                rivals["PyG"] = lambda: scatter(A.values[:, None] * features.index_select(0, cols), rows, 0, n, reduce)
            yield Contest(f"{name}, {reduce}", lambda: sparsa.spmm(A, features, reduce), rivals)


def _pruned(device: str) -> Iterator[tuple[str, sparsa.SparseTensor, int]]:
    weights = [(name, inputs.ours(matrix, device)) for name, matrix in inputs.suite("pruned") if "0.9_" in name]
    for name, A in [*weights, ("uniform", sparsa.random((1024, 1024), 0.1, device=device))]:
        yield from ((f"{name} × {columns}", A, columns) for columns in (256, 2048))


@row("90%-sparse weights, against dense matmul", 3, headline=True)
def pruned(device: str) -> Iterator[Contest]:
    for label, A, columns in _pruned(device):
        dense, x = A.to_dense(), torch.randn(A.shape[1], columns, device=device)
        yield Contest(label, lambda: A @ x, {"dense": lambda: dense @ x})


@row("10% of blocks, against torch's BSR and dense products", 2, 2)
def blocks(device: str) -> Iterator[Contest]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    for block in (16, 32, 64):
        for size, columns in ((1024, 256), (4096, 64), (2048, 1024)):
            A, x = (
                sparsa.random((size, size), 0.1, blocksize=block, dtype=dtype, device=device),
                torch.randn(size, columns, dtype=dtype, device=device),
            )
            S = A.to_torch(torch.sparse_bsr)
            narrow = torch.sparse_bsr_tensor(S.crow_indices().int(), S.col_indices().int(), S.values(), S.shape)
            rivals = each({"torch bsr64": S, "torch bsr32": narrow, "dense": A.to_dense()}, lambda T: T @ x)
            yield Contest(
                f"{size}² in {block}² × {columns}", lambda: A @ x, rivals, tolerance=max(1e-4, torch.finfo(dtype).eps)
            )


@row("Block-sparse attention, against FlexAttention", None, 1)
def block_attention(device: str) -> Iterator[Contest]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    dtype, length = torch.bfloat16 if device == "cuda" else torch.float32, 4096
    for block in (64, 128) if device == "cuda" else (128,):
        torch.compiler.reset()
        kept = (torch.rand(length // block, length // block, device=device) < 0.1).fill_diagonal_(True)
        pattern = sparsa.Pattern(kept.nonzero().T, (length, length), (block, block))
        mask = create_block_mask(
            lambda b, h, i, j: kept[i // block, j // block], None, None, length, length, device, block
        )
        qkv = [torch.randn(length, 8, 64, dtype=dtype, device=device) for _ in range(3)]
        by_head, compiled = (
            [x.transpose(0, 1)[None].contiguous() for x in qkv],
            torch.compile(flex_attention, dynamic=False),
        )
        yield Contest(
            f"{length}² in {block}², 10%",
            lambda: sparsa.attention(pattern, *qkv),
            {"Flex compiled": lambda: compiled(*by_head, block_mask=mask)},
            comparable={"Flex": lambda out: out[0].transpose(0, 1)},
            tolerance=max(1e-4, 2 * torch.finfo(dtype).eps),
        )
