"""GraphSAGE on sampled batches, each layer trimmed to the rows that the next reads. Ours differs by two lines."""

from functools import partial

import sparsa
from benchmarks import inputs
from benchmarks.jobs import OURS, Job
from benchmarks.sampled_training import Task, accuracy_after, bipartite, bipartite_csr
from benchmarks.sampling import classification

EPOCHS = 30


def load() -> Task:
    return classification(inputs.real_or_generated("graphs/github.npz", 37_700, 580_000), 128, [25, 10], 256, 18)


train = partial(accuracy_after, epochs=EPOCHS)
SCRIPTS = {
    OURS: partial(train, forward=bipartite, loader_class=sparsa.pyg.NeighborLoader, convert=sparsa.pyg.accelerate),
    "PyG with pyg-lib": partial(train, forward=bipartite),
    "PyG with pyg-lib, on CSR": partial(train, forward=bipartite_csr),
}
JOB = Job("GraphSAGE on sampled batches", load, SCRIPTS, "test accuracy", 0.02)
