"""Sampling, walks and graph building. Row `i` lists the nodes that `i` gathers from."""

from sparsa.graph.degrees import laplacian, normalize

__all__ = ["laplacian", "normalize"]
