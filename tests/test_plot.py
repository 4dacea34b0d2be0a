import numpy as np
import torch
from support import KINDS, dense, make

import sparsa


def _pictures(figure):
    return [np.asarray(axes.images[0].get_array()) > 0 for axes in figure.axes if axes.images]


def test_each_batch_item_gets_a_picture():
    for kind in KINDS.values():
        A = make(kind)
        is_stored = dense(A.with_values(torch.ones_like(A.values))).reshape(-1, 4, 6, A.dense_shape.numel()).any(-1)
        height, width = A.blocksize or (1, 1)
        assert np.array_equal(_pictures(sparsa.spy(A)), is_stored[:, ::height, ::width])


def test_a_lone_entry_of_a_huge_matrix_stays_visible():
    (picture,) = _pictures(sparsa.spy(sparsa.from_coo([[10**12 - 1], [0]], shape=(10**12, 10**12))))
    assert picture.sum() == 1 and picture[-1, 0] and picture.size <= 512**2
