"""Checks and times the GPU kernels on a GPU, or rehearses that without one."""
