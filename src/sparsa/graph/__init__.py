"""Sampling, walks and graph building. Row `i` lists the nodes that `i` gathers from."""

from sparsa.graph.components import connected_components
from sparsa.graph.degrees import laplacian, normalize
from sparsa.graph.negatives import negative_samples
from sparsa.graph.neighbors import knn, radius
from sparsa.graph.sampling import Sample, sample_neighbors, subgraph
from sparsa.graph.walks import random_walk

__all__ = [
    "Sample", "connected_components", "knn", "laplacian", "negative_samples", "normalize", "radius", "random_walk",
    "sample_neighbors", "subgraph",
]  # fmt: skip
