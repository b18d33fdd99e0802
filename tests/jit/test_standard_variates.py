"""Normal and gamma draws against SciPy's distribution functions, and the inlined generator."""

import numpy as np
import pytest
from scipy import stats

from jagslite.jit import standard_variates
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext, derive_rng
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal

MAX_Z_SCORE = 4.5


@native_function
def fill_with_draws(context: Ints, shape: float, result: Floats, count: int) -> int:
    """Draw from the uniform for `shape` -1, from the normal for 0, and otherwise from the gamma."""
    rng = derive_rng(context, 0)
    for i in range(count):
        if shape > 0:
            result[i] = draw_standard_gamma(rng, shape)
        else:
            result[i] = rng.random() if shape else draw_standard_normal(rng)
    return 0


def draw_sample(shape, count):
    context, result = ChainContext(np.zeros(1), 1), np.empty(count)
    fill_with_draws(context.buffer, float(shape), result, count)
    return result, context


def compute_max_z_score(sample, distribution):
    """Compare the counts in 100 equally likely bins, and in the tails, with their expectations."""
    tail = np.array([0, 1e-5, 1e-4, 1e-3])
    levels = np.concatenate([tail, np.arange(1, 100) / 100, 1 - tail[::-1]])
    counts, _ = np.histogram(sample, distribution.ppf(levels))
    expected = len(sample) * np.diff(levels)
    return np.abs((counts - expected) / np.sqrt(expected)).max()


def test_inlined_generator_continues_as_that_of_numpy():
    _, context = draw_sample(-1, 0)
    bit_generator = np.random.SFC64()
    words = context.buffer[-5:-1].view(np.uint64)
    bit_generator.state = bit_generator.state | {"state": {"state": words}}
    expected = np.random.Generator(bit_generator).random(1000)
    assert np.array_equal(draw_sample(-1, 1000)[0], expected)


def test_top_layer_of_the_ziggurat_has_the_area_of_the_others():
    widths, heights = standard_variates._WIDTHS, standard_variates._HEIGHTS
    np.testing.assert_allclose(widths[1:-1] * np.diff(heights)[1:], widths[0] * heights[1], 1e-9)


def test_normal_draws_have_the_normal_distribution():
    sample, _ = draw_sample(0, 8_000_000)
    assert compute_max_z_score(sample, stats.norm()) < MAX_Z_SCORE
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) * np.sqrt(len(sample)) < MAX_Z_SCORE


def test_ziggurat_that_accepts_every_edge_is_detected(monkeypatch):
    monkeypatch.setattr(standard_variates, "_test_layer_edge", lambda rng, layer, x: x)
    rng = np.random.default_rng(0)
    sample = np.array([draw_standard_normal(rng) for _ in range(1_000_000)])
    assert compute_max_z_score(sample, stats.norm()) > MAX_Z_SCORE


@pytest.mark.parametrize("shape", [0.05, 0.7, 1, 1.3, 4, 75, 1e9])
def test_gamma_draws_have_the_gamma_distribution(shape):
    sample, _ = draw_sample(shape, 2_000_000)
    assert compute_max_z_score(sample, stats.gamma(shape)) < MAX_Z_SCORE


@pytest.mark.parametrize("shape", [np.nan, np.inf])
def test_gamma_draw_ends_for_a_shape_that_is_not_finite(shape):
    assert not np.isfinite(draw_standard_gamma(np.random.default_rng(0), shape))
