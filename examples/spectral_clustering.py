"""Spectral clustering of a graph: k-means on the lowest eigenvectors of its Laplacian. It draws `clusters.png`."""

import argparse

import numpy as np
import torch
from example_data import citations
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import sparsa
from sparsa import SparseTensor


def largest_component(edges: SparseTensor) -> Tensor:
    """Its nodes. Each other component would take an eigenvector, of eigenvalue 0, for itself."""
    components = sparsa.graph.connected_components(edges)
    return (components == components.bincount().argmax()).nonzero()[:, 0]


def embedding(edges: SparseTensor, count: int) -> Tensor:
    """A point on the unit sphere for each node, from `(L + τ) v = w (D + τ) v`.

    The mean degree `τ` keeps short dangling chains from taking the lowest eigenvectors.
    """
    degrees = edges.sum(1)
    laplacian = sparsa.graph.laplacian(edges)
    mass = sparsa.diag(degrees + degrees.mean())
    _, vectors = sparsa.linalg.eigh(laplacian.with_diagonal(mass.values), count, M=mass)
    return torch.nn.functional.normalize(vectors)


def cluster(points: Tensor, labels: Tensor) -> Tensor:
    """A cluster for each point, numbered as the class that it best matches. The labels serve only that numbering."""
    count, data = points.shape[1], points.numpy(force=True)
    clusters = vq(data, kmeans(data, count, seed=0)[0])[0]
    shared = np.bincount(clusters * count + labels.numpy(force=True), minlength=count**2).reshape(count, count)
    return torch.from_numpy(linear_sum_assignment(shared, maximize=True)[1][clusters])


def draw(edges: SparseTensor, clusters: Tensor, labels: Tensor, path: str) -> None:
    """Springs lay the graph out: one along each edge, and one from each node to a spot near its cluster's corner."""
    angles, degrees = clusters * 2 * torch.pi / (clusters.max() + 1), edges.sum(1)
    spots = torch.stack([angles.cos(), angles.sin()], 1) + 0.3 * torch.randn(len(edges), 2)
    places = sparsa.linalg.solve(sparsa.graph.laplacian(edges) + sparsa.diag(degrees), degrees[:, None] * spots)
    colourings = {"Clusters, from the edges alone": clusters, "The true classes": labels}
    figure = Figure((10, 5.3), layout="constrained")
    for axes, (title, colours) in zip(figure.subplots(1, 2), colourings.items()):
        axes.add_collection(
            LineCollection(places[edges.triu().indices.T].numpy(), colors="0.8", linewidths=0.2, zorder=0)
        )
        axes.scatter(*places.T, c=colours, s=5, cmap="tab10", vmin=0, vmax=9)
        axes.set(title=title, aspect=1)
        axes.set_axis_off()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="a citation graph such as cora.npz; by default a generated one")
    graph = citations(parser.parse_args().data)
    nodes = largest_component(graph.edges)
    nodes = nodes[graph.labels[nodes] >= 0]
    edges, labels = graph.edges[nodes][:, nodes].double(), graph.labels[nodes]
    points = embedding(edges, int(labels.max()) + 1)
    clusters = cluster(points, labels)
    torch.manual_seed(0)
    draw(edges, clusters, labels, "clusters.png")
    print(f"{len(nodes):,} nodes, accuracy: {(clusters == labels).double().mean():.1%}")
