"""A truncated distribution whose scale far exceeds its interval has its limiting density."""

import numpy as np
import pytest
from scipy import stats

import jagslite

FAMILIES = {
    "dnorm(3, tau)": stats.uniform(1, 4),
    "dt(0, tau, 3)": stats.uniform(1, 4),
    "dlogis(9, tau)": stats.uniform(1, 4),
    "ddexp(2, tau)": stats.uniform(1, 4),
    "dlnorm(0, tau)": stats.loguniform(1, 5),
}


@pytest.mark.parametrize(("family", "limit"), FAMILIES.items())
def test_density_and_draws_reach_their_limit(family, limit):
    text = f"""model {{ log_tau ~ dunif(-300, -50) tau <- exp(log_tau)
      y ~ {family} T(1, 5) x ~ {family} T(1, 5) }}"""
    names = ["log_tau", "x", "deviance"]
    fit = jagslite.sample(text, {"y": 2.5}, monitor=names, seed=1, cores=1)
    np.testing.assert_allclose(fit["deviance"], -2 * limit.logpdf(2.5), atol=1e-5)
    assert stats.kstest(fit["x"].ravel(), limit.cdf).pvalue > 1e-4
    assert fit["log_tau"].min() < -290
