"""Tensors in, tensors out: no patterns and no autograd. Only the inner loops, in the subpackages, differ by device."""
