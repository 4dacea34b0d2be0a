"""Iterative methods. Each is a `Cycle` on an `Operator`; `convergence.py` restarts it and judges the true residual."""
