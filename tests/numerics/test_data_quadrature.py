import numpy as np
import pytest

from jagslite.numerics.data_quadrature import build_data_quadrature


@pytest.mark.parametrize("seed", range(30))
def test_quadrature_is_exact_for_cubics(seed):
    rng = np.random.default_rng(seed)
    y = rng.standard_t(rng.uniform(1, 10), rng.integers(1, 500)).round(rng.integers(0, 6))
    max_node_count = int(rng.integers(2, 70))
    node_count, nodes, counts, _ = build_data_quadrature(y, max_node_count)
    assert node_count == len(nodes) <= max_node_count
    assert (counts > 0).all()
    for power in range(4):
        tolerance = 1e-10 * (np.abs(y) ** power).sum()
        assert counts @ nodes**power == pytest.approx((y**power).sum(), abs=tolerance)


def test_outliers_do_not_coarsen_the_other_bins():
    y = np.append(np.random.default_rng(0).normal(size=5000), [-1e9, 1e6])
    _, nodes, counts, _ = build_data_quadrature(y, 64)
    assert counts @ np.exp(-(nodes**2)) == pytest.approx(np.exp(-(y**2)).sum(), rel=1e-4)
