"""DistilBERT with 90% of its linear weights pruned reads 800 texts of 128 tokens. Our script converts it first."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

import sparsa
from benchmarks import models
from benchmarks.jobs import OURS, Job

BATCHES = 50


def load() -> tuple[Module, Tensor]:
    torch.manual_seed(0)
    model = models.pruned("cpu")
    return model, torch.randint(model.config.vocab_size, (BATCHES, *models.BATCH))


def classify(given: tuple[Module, Tensor], convert: Callable[[Module], Module] = lambda model: model) -> float:
    model = convert(given[0])
    with torch.no_grad():
        return torch.cat([model(tokens).logits.softmax(1)[:, 1] for tokens in given[1]]).mean().item()


SCRIPTS = {
    OURS: partial(classify, convert=sparsa.nn.sparsify),
    "dense torch": classify,
    "dense torch, compiled": partial(classify, convert=partial(torch.compile, options={"freezing": True})),
}
JOB = Job("A pruned transformer", load, SCRIPTS, "mean probability of a label", 1e-4)
