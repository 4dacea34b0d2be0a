"""PyTorch Geometric on sparsa's kernels: one line speeds up a model, and graphs convert both ways."""

import importlib.util

if importlib.util.find_spec("torch_geometric") is None:
    raise ImportError("sparsa.pyg needs PyTorch Geometric, the extra sparsa[pyg]: pip install torch-geometric")

from sparsa.pyg.convert import from_pyg, to_pyg
from sparsa.pyg.layers import accelerate, report
from sparsa.pyg.loader import NeighborLoader
from sparsa.pyg.reports import LayerReport, Report

__all__ = ["LayerReport", "NeighborLoader", "Report", "accelerate", "from_pyg", "report", "to_pyg"]
