import numpy as np
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st

from jagslite.results.diagnostics import compute_diagnostics, compute_mean_ess

SHAPES = {
    "normal": lambda x: x,
    "skewed": lambda x: np.exp(3 * x),
    "counts": lambda x: np.round(2 * x),
    "apart": lambda x: x + np.arange(len(x))[:, None],
}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rho=st.sampled_from([-0.8, 0, 0.5, 0.99]),
    chains=st.integers(2, 4),
    draws=st.integers(4, 400),
    shape=st.sampled_from(list(SHAPES)),
    seed=st.integers(0, 1000),
)
def test_diagnostics_match_arviz(autoregressive, rho, chains, draws, shape, seed):
    x = np.stack([SHAPES[shape](autoregressive(rho, (chains, draws), seed + k)) for k in range(2)])
    diagnostics = compute_diagnostics(x)
    np.testing.assert_allclose(diagnostics.ess_bulk, array_stats.ess(x, method="bulk"), rtol=1e-6)
    np.testing.assert_allclose(compute_mean_ess(x), array_stats.ess(x, method="mean"), rtol=1e-6)
    with np.errstate(all="ignore"):
        r_hat = array_stats.rhat(x)
    np.testing.assert_allclose(
        np.minimum(diagnostics.r_hat, 1e6), np.minimum(r_hat, 1e6), rtol=1e-6
    )
    if shape != "counts":  # at a tie, rounding decides on which side of a quantile it falls
        tail = array_stats.ess(x, method="tail", prob=(0.05, 0.95))
        np.testing.assert_allclose(diagnostics.ess_tail, tail, rtol=1e-6)


def test_autoregression_ess_matches_closed_form(autoregressive):
    x = np.moveaxis(autoregressive(0.6, (4, 2000, 30)), 2, 0)
    ess = compute_diagnostics(x).ess_bulk
    assert abs(ess.mean() - 8000 * 0.4 / 1.6) < 4 * ess.std() / np.sqrt(30)


def test_drifting_chain_has_large_rhat(autoregressive):
    assert (
        compute_diagnostics((autoregressive(0, (1, 500)) + np.linspace(0, 3, 500))[None]).r_hat
        > 1.1
    )


def test_ess_is_scale_invariant(autoregressive):
    x = autoregressive(0.9)[None]
    np.testing.assert_allclose(compute_mean_ess(x * 1e-20), compute_mean_ess(x))
