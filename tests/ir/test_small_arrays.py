"""The small-array functions, compared with the NumPy functions that they replace."""

import numpy as np
import pytest

from jagslite.ir import small_arrays

SHAPES = [(), (0,), (1,), (7,), (3, 4), (2, 0), (100, 50)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("probability", [0.0, 0.001, 0.5, 0.999, 1.0])
def test_mask_queries_match_numpy(shape, probability):
    mask = np.random.default_rng(0).random(shape) < probability
    for view in (mask, mask.T, np.broadcast_to(mask, (2, *shape))):
        assert small_arrays.has_any(view) == view.any()
        assert small_arrays.has_all(view) == view.all()
        np.testing.assert_array_equal(small_arrays.find_nonzero(view), np.flatnonzero(view))


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 4)])
def test_find_range_matches_numpy(shape):
    values = np.random.default_rng(0).normal(size=shape).T
    assert small_arrays.find_range(values) == (values.min(), values.max())


@pytest.mark.parametrize("shape", [(1, 3), (4, 3), (2, 0, 3), (5000, 3)])
def test_broadcast_array_matches_numpy(shape):
    row = np.arange(3)[None]
    actual = small_arrays.broadcast_array(row, shape)
    np.testing.assert_array_equal(actual, np.broadcast_to(row, shape), strict=True)


@pytest.mark.parametrize("shape", [(3,), (1, 2)])
def test_broadcast_array_rejects_incompatible_shape(shape):
    with pytest.raises(ValueError, match=r"broadcast|dimensions"):
        small_arrays.broadcast_array(np.zeros((1, 3)), shape)
