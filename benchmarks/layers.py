"""One pruned linear layer against a dense one, from one token to thousands."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import sparsa
from benchmarks import inputs
from benchmarks.harness import Contest, row
from benchmarks.models import lacks_bfloat16
from benchmarks.peers import gradients

SHAPES = (768, 768), (3072, 768), (768, 3072)  # BERT's, as (out_features, in_features)
TOKENS = 1, 4, 16, 64, 256, 1000, 4000
TRAINING_TOKENS = 16, 256, 2048
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}


def _weights(sparsity: float, device: str) -> Iterator[tuple[str, Tensor]]:
    """Uniform patterns, and those of pruned networks."""
    for shape in SHAPES:
        if shape[0] * shape[1] * (1 - sparsity) <= inputs.LARGEST:
            weight = torch.randn(shape, device=device) * (torch.rand(shape, device=device) >= sparsity)
            yield "uniform {} × {}".format(*shape), weight
    for name, matrix in inputs.suite("pruned"):
        if f"{sparsity}_" in name:
            yield name.removeprefix("transformer_"), inputs.ours(matrix, device).to_dense()


def _layers(weight: Tensor, dtype: torch.dtype) -> tuple[nn.Module, nn.Linear]:
    dense = nn.Linear(*reversed(weight.shape), device=weight.device, dtype=dtype)
    dense.weight.detach().copy_(weight)
    return sparsa.nn.SparseLinear(dense), dense


def _dense_calls(layer: nn.Linear, x: Tensor) -> dict[str, Callable[[], Any]]:
    """Torch's own layer, and what its compiler would freeze that into: oneDNN, with the weight packed beforehand."""
    calls: dict[str, Callable[[], Any]] = {"dense": lambda: layer(x)}
    if x.is_cpu and torch.backends.mkldnn.is_available():
        packed, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight, len(x)), layer.bias
        calls["dense, oneDNN packed"] = lambda: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return calls


def _forward(sparsity: float, dtype: torch.dtype, device: str) -> Iterator[Contest]:
    # Without bfloat16 instructions dense bfloat16 is emulated, and float32 is the one to beat.
    is_emulated = dtype == torch.bfloat16 and lacks_bfloat16(device)
    for name, weight in _weights(sparsity, device):
        ours, dense = (layer.requires_grad_(False) for layer in _layers(weight, dtype))
        for tokens in TOKENS:
            x = torch.randn(tokens, weight.shape[1], device=device, dtype=dtype)
            if is_emulated:
                single, wide = copy.deepcopy(dense).float(), x.float()
                peers = {"dense": lambda: dense(x), "dense float32": lambda: single(wide)}
            else:
                peers = _dense_calls(dense, x)
            yield Contest(f"{name} × {tokens}", lambda: ours(x), peers, tolerance=TOLERANCES[dtype])


@row("One layer at 90%, float32", 3, covers="nn")
def single(device: str) -> Iterator[Contest]:
    return _forward(0.9, torch.float32, device)


@row("One layer at 70%, float32", 1.3)
def fuller(device: str) -> Iterator[Contest]:
    return _forward(0.7, torch.float32, device)


@row("One layer at 90%, bfloat16", 1.5)
def brain(device: str) -> Iterator[Contest]:
    return _forward(0.9, torch.bfloat16, device)


@row("One layer at 90%, forward and all gradients, against masked dense", 2)
def training(device: str) -> Iterator[Contest]:
    for name, weight in _weights(0.9, device):
        (ours, dense), is_kept = _layers(weight, torch.float32), weight != 0
        mask = is_kept.float()
        for tokens in TRAINING_TOKENS:
            grad, x = (torch.randn(tokens, size, device=device) for size in weight.shape)
            x.requires_grad_()

            def masked() -> tuple[Tensor, ...]:
                out = nn.functional.linear(x, dense.weight * mask, dense.bias)
                return gradients(out, [dense.weight, x, dense.bias], grad)

            yield Contest(
                f"{name} × {tokens}",
                lambda: gradients(ours(x), [ours.weight.values, x, ours.bias], grad),
                {"masked dense": masked},
                comparable={"masked": lambda results: (results[0], results[1][is_kept], *results[2:])},
            )
