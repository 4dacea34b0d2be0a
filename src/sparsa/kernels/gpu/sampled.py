"""The sampled product."""

import triton.language as tl

from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.runtime import Bound, kernel, padded, split_grid, sum_type, through, tiles
from sparsa.kernels.records import Launch, Sizes, Types


@kernel
def _sampled(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, owners: tl.tensor, cols: tl.tensor, order: tl.tensor, nnz: tl.tensor,
    width: tl.tensor, channels: tl.tensor, feature_stride: tl.tensor, channel_stride: tl.tensor,
    ENTRIES: tl.constexpr, CHANNELS: tl.constexpr, FEATURES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    first, tile = split_grid(nnz, ENTRIES)
    slot, channel = first + tl.arange(0, ENTRIES)[:, None], tile * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    stored = slot < nnz
    live = stored & (channel < channels)
    left = a + through(owners, slot, stored) * width * channels + channel * channel_stride
    right = b + through(cols, slot, stored) * width * channels + channel * channel_stride
    total = tl.zeros((ENTRIES, CHANNELS, FEATURES), SUM)
    for step in range(0, width, FEATURES):
        feature = step + tl.arange(0, FEATURES)[None, None, :]
        mask, offset = live[:, :, None] & (feature < width), feature.to(tl.int64) * feature_stride
        factor = tl.load(left[:, :, None] + offset, mask, 0).to(SUM)
        total += factor * tl.load(right[:, :, None] + offset, mask, 0).to(SUM)
    tl.store(out + through(order, slot, stored) * channels + channel, tl.sum(total, 2).to(out.dtype.element_ty), live)


def sampled(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    """`out[e] = a[row(e)] · b[col(e)]` for each channel, from `(a, b, out)`."""
    width, channels, trailing = sizes[:3]
    together = padded(channels, most=32) if trailing else 1
    features = padded(width, most=64 // together)
    entries = min(2048 // (together * features), 256)
    return Bound(
        _sampled, tiles(rows.nnz, entries) * tiles(channels, together), rows.indptr.device,
        owners=rows.row_of_slot(), cols=rows.cols, order=rows.order, nnz=rows.nnz, width=width, channels=channels,
        feature_stride=channels if trailing else 1, channel_stride=1 if trailing else width,
        ENTRIES=entries, CHANNELS=together, FEATURES=features, SUM=sum_type(types.x), num_warps=4,
    )  # fmt: skip
