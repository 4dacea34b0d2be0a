"""Graph matching. Everything maximises."""

from sparsa.matching.affinities import affinity
from sparsa.matching.linear import hungarian, sinkhorn
from sparsa.matching.quadratic import ipfp, rrwm, spectral

__all__ = ["affinity", "hungarian", "ipfp", "rrwm", "sinkhorn", "spectral"]
