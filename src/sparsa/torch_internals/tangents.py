"""Forward mode inside the `jvp` of a custom function."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.autograd import forward_ad


@contextlib.contextmanager
def outer_tangents(saved: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Let outer forward-mode transforms follow a `jvp`, which torch hides from them. Gives the primals of `saved`."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor).primal for tensor in saved]
