"""One seed gives one set of chains, for models that between them use every kind of kernel."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jagslite
from jagslite import resources
from jagslite.runtime import scheduler

pytestmark = pytest.mark.filterwarnings(
    "ignore::jagslite.ConvergenceWarning", "error:.*cannot be replayed"
)
MATRICES = """model {
  for (i in 1:4) { y[i, 1:2] ~ dmnorm(m[], P[, ]) }
  m[1:2] ~ dmnorm(zero[], R[, ])
  P[1:2, 1:2] ~ dwish(R[, ], 3)
  w[1:3] ~ ddirch(ones[])
  for (i in 1:5) { k[i] ~ dcat(w[]); v[i] ~ dnorm(k[i] + m[1], 1) }
  t ~ dexp(exp(m[2]))
  late ~ dinterval(t, 1)
}"""
MATRIX_DATA = {
    "y": [[1, 2], [0, 1], [2, 2], [1, None]],
    "v": [1.0, 3.2, 2.5, 4.0, 1.9],
    "zero": [0, 0],
    "ones": [1, 1, 1],
    "R": np.eye(2),
    "late": 1,
}
COUNTS = """model {
  for (i in 1:3) { n[i] ~ dpois(rate); for (j in 1:2) { y[i, j] ~ dbin(p, n[i]) } }
  rate ~ dgamma(2, 0.5)
  p ~ dbeta(2, 2)
  for (k in 1:2) { iteration_count[k] ~ dpois(rate) }
  total ~ dsum(iteration_count[1], iteration_count[2])
}"""
GLM = """model {
  for (i in 1:900) { y[i] ~ %s }
  for (k in 1:2) { b[k] ~ dnorm(0, 0.1) }
}"""
_rng = np.random.default_rng(1)
GLM_DATA = {"x": _rng.normal(size=900), "y": _rng.integers(2, size=900)}
WALK = """model {
  x[1] ~ dnorm(0, 1)
  for (t in 1:80) { x[t + 1] ~ dnorm(x[t], tau); y[t] ~ dbern(ilogit(x[t])) }
  tau ~ dgamma(2, 0.2)
}"""
INLINE_MODELS = {
    "subsampled": (GLM % "dbern(ilogit(b[1] + b[2] * x[i]))", GLM_DATA),
    "gaussian_approximation": (GLM % "dbern(icloglog(b[1] + b[2] * x[i]))", GLM_DATA),
    "augmented": (WALK, {"y": GLM_DATA["y"][:80]}),
    "matrices": (MATRICES, MATRIX_DATA),
    "counts": (COUNTS, {"y": [[2, 3], [0, 1], [4, 2]], "total": 7}),
}
CASES = [
    ("counts", None),
    ("road", None),
    ("road", "gibbs"),
    ("road", {"beta0": "gaussian", "beta1": "gaussian"}),
    ("logistic", None),
    ("hatching", None),
    ("growth", None),
    ("failures", None),
    ("change_point", None),
    ("change_point", "gibbs"),
    ("occupancy", None),
    ("recapture", None),
    ("selection", None),
    ("rasch", None),
    ("subsampled", None),
    ("gaussian_approximation", None),
    ("augmented", None),
    ("matrices", None),
    ("matrices", "gibbs"),
]


@pytest.mark.parametrize(("name", "samplers"), CASES, ids=str)
def test_seed_determines_the_chains(name, samplers, monkeypatch, assert_same):
    directory = resources.folder("models") / name
    source = INLINE_MODELS.get(name, (directory / "model.bug", directory / "data.R"))
    options = {"chains": 2, "seed": 5, "samplers": samplers}
    warmup = 60 if name == "selection" else 450  # long enough for every stage of adaptation
    expected = jagslite.sample(*source, warmup=warmup, draws=60, cores=1, **options)
    first, *_ = expected
    assert not np.array_equal(expected[first][0], expected[first][1])

    monkeypatch.setattr(scheduler, "_MIN_THREADED_CHUNK_SECONDS", 0.0)
    model = jagslite.Model(*source, cores=2, **options)
    for iteration_count in (12, 1, 37, warmup - 50):
        model.update(iteration_count)
    thinned = model.sample(5, ["deviance", first], thin=3)
    model.update(5)
    middle = model.sample(10)
    np.testing.assert_array_equal(thinned[first], expected[first][:, 2:15:3])

    # The saved state determines a chain's future, in a newly compiled model too.
    continued = jagslite.Model.from_fit(pickle.loads(pickle.dumps(middle))).sample(30)
    for node in expected:
        np.testing.assert_array_equal(middle[node], expected[node][:, 20:30])
        np.testing.assert_array_equal(continued[node], expected[node][:, 30:])
    assert_same(continued, model.sample(30))
    with ThreadPoolExecutor(1) as pool:  # restores each chain several times during warm-up
        assert_same(
            jagslite.sample(*source, warmup=warmup, draws=60, executor=pool, **options), expected
        )

    log_likelihoods = thinned.log_likelihood().values()
    replayed = sum(np.nansum(values.reshape(2, 5, -1), axis=2) for values in log_likelihoods)
    np.testing.assert_allclose(-2 * replayed, thinned["deviance"], rtol=1e-9)


def test_rng_seed_reproduces_a_run_with_distinct_chains(line, assert_same):
    inits = {".RNG.name": "base::Wichmann-Hill", ".RNG.seed": 7, "a": 0, "b": 0, "tau": 1}
    fit = jagslite.sample(*line, inits=inits, draws=50)
    assert_same(fit, jagslite.sample(*line, inits=inits, draws=50))
    assert len(np.unique(fit["a"][:, -1])) == 4
    other = jagslite.sample(*line, inits=inits | {".RNG.seed": 8}, draws=50)
    assert not np.isin(other["a"], fit["a"]).any()


def test_unseeded_runs_differ(line):
    first, second = (jagslite.sample(*line, draws=30)["a"] for _ in range(2))
    assert not np.isin(first, second).any()
