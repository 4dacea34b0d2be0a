"""Reductions, softmax and aggregation."""
