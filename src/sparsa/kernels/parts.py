"""Sparse × dense on some of a tensor's entries, on any device."""

from torch import Tensor

from sparsa.kernels.backends import product_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.launching import Run, returning
from sparsa.kernels.memory import allocator, require_fit
from sparsa.kernels.plans import Key, Plans, plans_of, take
from sparsa.kernels.records import Sizes, Types


def _rows_through(plans: Plans, row_key: Key, col_key: Key, place_key: Key) -> Rows:
    rows, places = plans.rows(row_key, col_key), plans.ids(place_key)
    order = places if rows.order is None else take(places, rows.order)
    return Rows(rows.indptr, order, rows.cols, rows.nnz, rows.col_count)


def part_spmm(values: Tensor, x: Tensor, coords: Tensor, rows: Key, cols: Key, places: Key) -> Run:
    """`out[rows(e)] = Σ values[places(e)] * x[cols(e)]`."""
    width, allocate = x.shape[1:].numel(), allocator((rows[-1], *x.shape[1:]), x)
    require_fit(coords, (values, places[-1]), (x, cols[-1] * width))
    if not (coords.shape[1] and width):
        return lambda values, x: allocate().zero_()
    plan = plans_of(coords).kept(_rows_through, rows, cols, places)
    launch = product_kernels(x).spmm(plan, Sizes(width), Types(values.dtype, x.dtype, x.dtype))
    return returning(launch, allocate, values, x)
