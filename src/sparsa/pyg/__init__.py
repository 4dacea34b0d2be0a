"""PyTorch Geometric on sparsa's kernels: one line speeds up a model, and graphs convert both ways."""

from sparsa.errors import require_extra

require_extra("torch_geometric", "pyg", "sparsa.pyg")

from sparsa.pyg.convert import from_pyg, to_pyg
from sparsa.pyg.layers import accelerate, report
from sparsa.pyg.loader import NeighborLoader
from sparsa.pyg.reports import LayerReport, Report

__all__ = ["LayerReport", "NeighborLoader", "Report", "accelerate", "from_pyg", "report", "to_pyg"]
