import numpy as np
import pytest

from jagslite.jit.compilation import jit_function
from jagslite.numerics.polya_gamma import _is_below_series, draw_polya_gamma


@jit_function
def draw_samples(rng, count, tilt, size):
    samples = np.empty(size)
    for i in range(size):
        samples[i] = draw_polya_gamma(rng, count, tilt)
    return samples


def compute_z_scores(x, count, tilt):
    """Return the z-scores of the mean, the variance and the Laplace transform."""
    rates = 2 * np.pi**2 * (np.arange(2_000_000) + 0.5) ** 2 + tilt**2 / 2
    mean = count * (np.tanh(tilt / 2) / (2 * tilt) if tilt else 0.25)
    pairs = [(x, mean), ((x - mean) ** 2, count * (rates**-2.0).sum())]
    for t in np.array([0.3, 3]) / mean:
        ratio = np.cosh(tilt / 2) / np.cosh(np.sqrt(tilt**2 / 4 + t / 2))
        pairs.append((np.exp(-t * x), ratio**count))
    return np.array([abs(f.mean() - expected) / f.std() for f, expected in pairs]) * np.sqrt(len(x))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("tilt", [0.0, 0.7, -3.1, 3.2, 8.0, 200.0])
def test_moments_match_closed_forms(count, tilt):
    x = draw_samples(np.random.default_rng(1), count, tilt, 400_000)
    assert compute_z_scores(x, count, tilt).max() < 4.5
    assert compute_z_scores(1.02 * x, count, tilt).max() > 4.5


@pytest.mark.parametrize("x", [0.3, 0.64, 0.65, 1.0])
def test_series_equals_density_over_envelope(x):
    n = np.arange(200) + 0.5
    density = ((-1) ** np.arange(200) * np.pi * n * np.exp(-(n**2) * np.pi**2 * x / 2)).sum()
    levy = np.sqrt(2 / (np.pi * x**3)) * np.exp(-1 / (2 * x))
    ratio = density / (levy if x <= 0.64 else np.pi / 2 * np.exp(-(np.pi**2) * x / 8))
    assert _is_below_series(ratio - 1e-10, x)
    assert not _is_below_series(ratio + 1e-10, x)


@pytest.mark.parametrize(("count", "tilt"), [(0, 1.0), (1, np.inf), (1, np.nan)])
def test_zero_count_or_nonfinite_tilt_gives_zero(count, tilt):
    assert not draw_samples(np.random.default_rng(1), count, tilt, 3).any()
