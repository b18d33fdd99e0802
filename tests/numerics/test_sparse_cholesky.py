import numpy as np

from jagslite.numerics.sparse_cholesky import analyze_pattern


def test_lattice_is_ordered_to_reduce_fill():
    """In its natural order, a 30 by 30 lattice needs about 900 · 31²/2 operations."""
    sites = np.arange(900).reshape(30, 30)
    rows = np.concatenate([sites, sites[1:], sites[:, 1:]], axis=None)
    columns = np.concatenate([sites, sites[:-1], sites[:, :-1]], axis=None)
    pattern = analyze_pattern(900, rows, columns, 1e9)
    assert sorted(pattern.order) == list(range(900))
    assert pattern.operation_count < 900 * 31**2 / 2 / 2
