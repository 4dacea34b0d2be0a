"""Walking, drawing from and building graphs in plain torch: the oracle, and the kernels of every other device."""

from sparsa.kernels.reference.graphs.components import components
from sparsa.kernels.reference.graphs.degrees import loopless
from sparsa.kernels.reference.graphs.draws import integers, permutation, unstored_columns
from sparsa.kernels.reference.graphs.neighbors import is_among_least, nearest, within
from sparsa.kernels.reference.graphs.walks import walk
