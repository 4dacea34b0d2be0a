"""Numba kernels for walking, drawing from and building graphs. `reference.graphs` documents each function."""

from sparsa.kernels.cpu.graphs.components import components
from sparsa.kernels.cpu.graphs.degrees import loopless, normalize
from sparsa.kernels.cpu.graphs.draws import integers, permutation, unstored_columns
from sparsa.kernels.cpu.graphs.least import is_among_least
from sparsa.kernels.cpu.graphs.neighbors import nearest, within
from sparsa.kernels.cpu.graphs.walks import walk
