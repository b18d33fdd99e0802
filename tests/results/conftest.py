import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

from jagslite.language import parse_text
from jagslite.results import criteria
from jagslite.results.fit import Fit
from jagslite.results.run_protocols.plots import RunSettings
from jagslite.results.trace import Trace

matplotlib.use("Agg")

NORMAL_MEAN = "model {\n  for (i in 1:N) { y[i] ~ dnorm(mu, 1) }\n  mu ~ dflat()  # <b>flat</b>\n}"


class NormalMeanRun:
    """y ~ N(mu, 1) with mu ~ N(mean(y) + shift, 1 / n), the exact posterior if shift is 0."""

    tree = parse_text(NORMAL_MEAN)
    plan = "mu: exact <draw>"

    def __init__(self, y, shift, seed):
        self.y, self.rng = np.asarray(y, float), np.random.default_rng(seed)
        self.n = np.isfinite(self.y).sum()
        self.mu = self.rng.normal(np.nanmean(self.y) + shift, self.n**-0.5, (4, 1000))

    def get_settings(self):
        return RunSettings(seed=None, version=None, warmup=0)

    def get_observed_values(self):
        return {"y": self.y}

    def find_integer_names(self):
        return frozenset()

    def compute_log_likelihood(self):
        return {"y": Trace.from_array(stats.norm.logpdf(self.y, self.mu[..., None]), "y")}

    def compute_loo(self, selection, max_refits, executor):
        return criteria.Elpd("LOO", pd.DataFrame(criteria.compute_loo_columns(self._score_rows())))

    def compute_waic(self, selection):
        return criteria.Elpd(
            "WAIC", pd.DataFrame(criteria.compute_waic_columns(self._score_rows()))
        )

    def _score_rows(self):
        return stats.norm.logpdf(self.y[np.isfinite(self.y), None, None], self.mu)

    def compute_penalty(self):
        return float(self.n * np.mean((self.mu[0] - self.mu[1]) ** 2) / 2)

    def predict(self, new_data, monitor, resample):
        size = len(self.y) if new_data is None else new_data["N"]
        return Fit(
            {"y": Trace.from_array(self.rng.normal(self.mu[..., None], 1, (4, 1000, size)), "y")}
        )

    def replicate_observations(self, names, draw_count):
        return self.predict(None, names, None)


@pytest.fixture
def normal_mean():
    def build_normal_mean_fit(y, shift=0.0, seed=1):
        run = NormalMeanRun(y, shift, seed)
        return Fit({"mu": Trace(run.mu, "mu")}, run=run)

    return build_normal_mean_fit


@pytest.fixture
def y():
    return np.random.default_rng(5).normal(3, 1, 25)


@pytest.fixture(scope="session")
def build_fit_from_arrays():
    def build_fit(labels=None, **arrays):
        traces = {name: Trace.from_array(np.asarray(x, float), name) for name, x in arrays.items()}
        return Fit(traces, labels=labels)

    return build_fit


@pytest.fixture(scope="session")
def autoregressive():
    """Stationary chains of unit variance along axis 1."""

    def simulate_chains(rho, shape=(4, 1000), seed=0):
        noise = np.random.default_rng(seed).normal(size=shape)
        noise[:, 1:] *= np.sqrt(1 - rho**2)
        return signal.lfilter([1], [1, -rho], noise, axis=1)

    return simulate_chains
