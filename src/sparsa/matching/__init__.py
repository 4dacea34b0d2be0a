"""Graph matching. Everything maximises."""

from sparsa.matching.affinities import affinity
from sparsa.matching.exact import hungarian
from sparsa.matching.quadratic import ipfp, rrwm, spectral
from sparsa.matching.soft import sinkhorn

__all__ = ["affinity", "hungarian", "ipfp", "rrwm", "sinkhorn", "spectral"]
