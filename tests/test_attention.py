"""Attention against torch's and PyG's."""

import math

import pytest
import torch
from support import dense, skewed
from torch.nn.functional import scaled_dot_product_attention

import sparsa


@pytest.mark.parametrize("mask_type", ["pattern", "bool", "float"])
@pytest.mark.parametrize("blocksize", [None, (4, 4)])
def test_agrees_with_scaled_dot_product_attention(mask_type, blocksize):
    allowed = (torch.rand(2, 12, 16) < 0.3).index_fill(2, torch.tensor(0), True)  # a ragged, rectangular batch
    A = sparsa.from_dense(allowed, blocksize=blocksize)
    A = A.with_values(torch.randn(A.values.shape, dtype=torch.float64)) if mask_type == "float" else A
    is_stored = dense(A.with_values(torch.ones(A.values.shape))) > 0
    mask = {"pattern": is_stored, "bool": allowed, "float": dense(A).double().masked_fill(~is_stored, -math.inf)}[
        mask_type
    ]
    qkv = [
        torch.randn(2, n, 3, width, dtype=torch.float64, requires_grad=True) for n, width in ((12, 8), (16, 8), (16, 5))
    ]
    ours = sparsa.attention(A.pattern if mask_type == "pattern" else A, *qkv)
    theirs = scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), mask[:, None]).transpose(1, 2)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), qkv)) for out in (ours, theirs)))


def test_a_row_of_100_000_entries():
    pattern = sparsa.from_dense(torch.tensor([[1.0], [0]]).expand(2, 100_000)).pattern
    q, k, v = torch.randn(2, 2, 8), torch.randn(100_000, 2, 8), torch.rand(100_000, 2, 8)
    expected = scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in (q, k, v))).transpose(0, 1)
    torch.testing.assert_close(
        sparsa.attention(pattern, q, k, v), (expected * torch.tensor([1, 0])[:, None, None]).float()
    )


def test_gat_agrees_with_pyg_on_a_multigraph():
    pyg = pytest.importorskip("torch_geometric.nn")
    from benchmarks.attention import gat_layer_like

    A, x = skewed(30, 30, 100, 40), torch.randn(30, 6, requires_grad=True)
    conv = pyg.GATConv(6, 5, 3, add_self_loops=False)
    ours = gat_layer_like(conv)(A, x).unflatten(1, (5, 3)).mT.flatten(1)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out.square().mean(), x)) for out in (ours, conv(x, A.indices.flip(0))))
    )
