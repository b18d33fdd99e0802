"""Log-normal random effects are non-centred on the log scale."""

import numpy as np
from scipy import stats

from jagslite.density.transform import Transform
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
)

COUNTS = np.random.default_rng(0).poisson(0.4, 100)
TEXT = """m ~ dnorm(0, 1) s ~ dunif(0, 2)
  for (i in 1:100) { r[i] ~ dlnorm(m, 1 / s^2) y[i] ~ dpois(r[i]) }"""


@define_case(TEXT, {"r": "NUTS"}, draws=2000, y=COUNTS)
def sparse_counts(rng):
    m, s = rng.uniform(-2.5, 0, 40_000), rng.uniform(0, 2, 40_000)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    rates, log_weights = np.exp(m[:, None] + s[:, None] * nodes), stats.norm.logpdf(m)
    for y, count in enumerate(np.bincount(COUNTS)):
        log_weights += count * np.log(rates**y * np.exp(-rates) @ weights)
    return log_weights, {"m": m, "s": s}


def test_scale_of_weakly_identified_effects_matches_quadrature():
    assert "non-centred" in str(assert_posterior_matches(sparse_counts).plan)


def test_missing_jacobian_of_the_logarithm_is_detected(monkeypatch):
    add_noncentered = Transform._add_noncentered

    def add_without_jacobian(self, effects):
        add_noncentered(self, effects)
        self._jacobian[-1] = 0.8 * self._jacobian[-1]

    monkeypatch.setattr(Transform, "_add_noncentered", add_without_jacobian)
    assert_posterior_differs(sparse_counts)
