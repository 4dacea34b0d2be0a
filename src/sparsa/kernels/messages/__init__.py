"""Kernels generated from the expression of a message. Only `cpu.messages` and `gpu.messages` differ by device."""
