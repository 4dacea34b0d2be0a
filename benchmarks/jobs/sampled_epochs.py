"""GraphSAGE trained on sampled batches. sparsa's script differs by its loader's import and one line."""

from functools import partial

import sparsa
from benchmarks import inputs
from benchmarks.jobs import OURS, Job
from benchmarks.sampled_training import Task, accuracy_after, plain, trimmed
from benchmarks.sampling import classification

EPOCHS = 15


def load() -> Task:
    return classification(inputs.real_or_generated("graphs/github.npz", 37_700, 580_000), 128, [25, 10], 256, 18)


train = partial(accuracy_after, epochs=EPOCHS)
SCRIPTS = {
    OURS: partial(train, forward=plain, loader_class=sparsa.pyg.NeighborLoader, convert=sparsa.pyg.accelerate),
    "PyG with pyg-lib": partial(train, forward=plain),
    "PyG with pyg-lib, trim_to_layer": partial(train, forward=trimmed),
}
JOB = Job("GraphSAGE on sampled batches", load, SCRIPTS, "test accuracy", 0.02)
