"""Lines of indices and values, to and from ASCII text."""

from sparsa.kernels.cpu.text.parsing import parse_lines
from sparsa.kernels.cpu.text.printing import print_lines

__all__ = ["parse_lines", "print_lines"]
