"""Any message, written in ordinary torch, as one kernel with its reduction.

`Edges` hands out stand-ins for gathered operands, which record an expression; its reductions compile and run it.
"""

from sparsa.messages import shapes  # noqa: F401 - it registers its rules
from sparsa.messages.edges import Edges
from sparsa.messages.propagation import propagate
from sparsa.messages.stand_in import StandIn, real, settle, sources

__all__ = ["Edges", "StandIn", "propagate", "real", "settle", "sources"]
