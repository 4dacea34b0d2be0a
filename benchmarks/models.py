"""All of DistilBERT, with 90% of its linear weights pruned by size. The model comes from Hugging Face."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import sparsa
from benchmarks.harness import Contest, row

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 16, 128
LABEL = "{} × {} tokens".format(*BATCH)


def _layers(model: nn.Module) -> list[nn.Linear]:
    return [layer for layer in model.base_model.modules() if isinstance(layer, nn.Linear)]


@functools.cache
def _on_cpu() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    for weight in (layer.weight.detach() for layer in _layers(model)):
        weight[weight.abs() <= weight.abs().flatten().kthvalue(round(0.9 * weight.numel())).values] = 0
    return model


def pruned(device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    return copy.deepcopy(_on_cpu()).to(device, dtype)


def _tokens(device: str) -> Tensor:
    return torch.randint(_on_cpu().config.vocab_size, BATCH, device=device)


def _inference(model: nn.Module, tokens: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    @torch.inference_mode()
    def call() -> tuple[Tensor, Tensor]:
        out = model(tokens, output_hidden_states=True)
        return out.logits, out.hidden_states[-1]

    return call


def lacks_bfloat16(device: str) -> bool:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return device == "cpu" and flags.isdisjoint(["avx512_bf16", "amx_bf16", "bf16"])


@row("DistilBERT at 90%, float32", 2.5)
def single(device: str) -> Iterator[Contest]:
    tokens, ours = _tokens(device), sparsa.nn.sparsify(pruned(device))
    yield Contest(LABEL, _inference(ours, tokens), {"dense": _inference(pruned(device), tokens)})


@row("DistilBERT at 90%, bfloat16", 1.2)
def brain(device: str) -> Iterator[Contest]:
    tokens, ours = _tokens(device), sparsa.nn.sparsify(pruned(device, torch.bfloat16))
    dtypes = [torch.bfloat16] + [torch.float32] * lacks_bfloat16(device)  # where dense bfloat16 is emulated
    peers = {f"dense {dtype}".replace("torch.", ""): _inference(pruned(device, dtype), tokens) for dtype in dtypes}
    yield Contest(LABEL, _inference(ours, tokens), peers, tolerance=0.05)  # it rounds to 8 bits about sixty times


def _training_step(model: nn.Module, tokens: Tensor, labels: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    # The rate is so small that rivals still agree after different numbers of steps. The work is the same.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-12, fused=True)

    def step() -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)  # for dropout
        optimizer.zero_grad()
        loss = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach(), model.base_model.embeddings.position_embeddings.weight.grad

    return step


@row("DistilBERT at 90%, a training step against masked dense", 2)
def training(device: str) -> Iterator[Contest]:
    tokens, labels, masked = _tokens(device), torch.randint(2, BATCH[:1], device=device), pruned(device)
    for layer in _layers(masked):
        prune.custom_from_mask(layer, "weight", layer.weight != 0)
    ours = _training_step(sparsa.nn.sparsify(pruned(device)), tokens, labels)
    yield Contest(LABEL, ours, {"masked dense": _training_step(masked, tokens, labels)})
