"""Sampling, walks and graph building. Row `i` lists the nodes that `i` gathers from."""

from sparsa.graph.degrees import laplacian, normalize
from sparsa.graph.sampling import Sample, sample_neighbors, subgraph

__all__ = ["Sample", "laplacian", "normalize", "sample_neighbors", "subgraph"]
