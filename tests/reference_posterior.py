"""Reference posteriors that are independent of jagslite, and z-scores of its draws.

A case is a model with a function that gives weighted draws: usually from the prior, weighted by
the likelihood. Means and variances are compared in the Monte Carlo errors of both sides.
"""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import jagslite
from jagslite.results.diagnostics import compute_mean_ess
from jagslite.runtime.chain import Chain

REFERENCE_DRAW_COUNT = 200_000  # weighted draws
MAX_Z_SCORE, MIN_BROKEN_Z_SCORE = 4.5, 6.0  # standard errors
MIN_ESS = 300  # effective draws


@dataclass(frozen=True, eq=False)
class Case:
    reference: Callable  # generator -> (log weights, {name: (draw, *shape)})
    text: str
    data: dict
    plan: dict
    options: dict = field(default_factory=dict)
    draws: int = 5000

    @property
    def __name__(self):
        return self.reference.__name__ + (f"-{self.options['samplers']}" if self.options else "")

    def with_samplers(self, samplers, **plan):
        return replace(self, plan=plan, options={"samplers": samplers})

    def build_model(self):
        text = f"model {{ {self.text} }}"
        return jagslite.Model(text, self.data, chains=2, seed=1, cores=1, **self.options)


def define_case(text, plan, draws=5000, **data):
    return lambda reference: Case(reference, text, data, plan, draws=draws)


@functools.cache
def _compute_moments(reference):
    """Return, for each name, the means, the variances and the squared errors of both."""
    with np.errstate(all="ignore"):
        log_weights, values = reference(np.random.default_rng(0))
    moments = {}
    for name, x in values.items():
        weights = np.exp(np.zeros(len(x)) + log_weights - np.nanmax(log_weights))
        is_possible = weights > 0
        x, weights = (
            x[is_possible].reshape(is_possible.sum(), -1),
            weights[is_possible] / weights[is_possible].sum(),
        )
        assert 1 / (weights @ weights) > 2 * MIN_ESS, "the reference is too imprecise"
        mean = weights @ x
        squares = (x - mean) ** 2
        variance = weights @ squares
        moments[name] = mean, variance, weights**2 @ squares, weights**2 @ (squares - variance) ** 2
    return moments


def compute_max_z_score(case, model):
    """Return the largest z-score of a mean or variance, and the smallest effective sample size."""
    moments = _compute_moments(case.reference)
    model.update(1000)
    fit = model.sample(case.draws, list(moments), check=False)
    errors, sizes = [], []
    for name, (mean, variance, *reference_variances) in moments.items():
        x = np.moveaxis(fit[name].reshape(2, case.draws, -1), 2, 0)
        is_constant = variance < 1e-20
        np.testing.assert_allclose(x[is_constant] - mean[is_constant, None, None], 0, atol=1e-9)
        statistics = x, (x - mean[:, None, None]) ** 2
        for values, expected, reference_variance in zip(
            statistics, (mean, variance), reference_variances, strict=True
        ):
            values, expected, reference_variance = (
                values[~is_constant],
                expected[~is_constant],
                reference_variance[~is_constant],
            )
            sizes += list(size := compute_mean_ess(values))
            error = np.sqrt(values.var(axis=(1, 2)) / size + reference_variance)
            errors += list(np.abs(values.mean(axis=(1, 2)) - expected) / error)
    return np.max(errors), np.min(sizes)


def assert_posterior_matches(case):
    model = case.build_model()
    assert {name: model.plan[name] for name in case.plan} == case.plan
    error, size = compute_max_z_score(case, model)
    assert error < MAX_Z_SCORE
    assert size > MIN_ESS
    return model


def assert_posterior_differs(case):
    assert compute_max_z_score(case, case.build_model())[0] > MIN_BROKEN_Z_SCORE


def assert_restored_chain_continues(model, warmup_steps=(0, 7, 18, 26, 30, 41)):
    """Restore a chain after each of `warmup_steps` iterations, and after warm-up has ended."""
    compiled = model._compiled
    unbroken, restored = (Chain.from_initial_values(compiled, 3, {}) for _ in range(2))
    for count in [*warmup_steps, None, 3, 3, 5, 6]:
        restored = Chain.from_state(compiled, restored.copy_state())
        for chain in (unbroken, restored):
            chain.end_adaptation() if count is None else chain.run_iterations(count)
        np.testing.assert_array_equal(restored.context.state, unbroken.context.state)


def patch_return_value(monkeypatch, owner, name, change):
    """Pass whatever a function returns through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(original(*a, **k)))


def patch_arguments(monkeypatch, owner, name, change):
    """Pass a function's arguments through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: original(*change(*a), **k))


def inject_density_error(monkeypatch, owner, name, index):
    """Halve the log density that a function is given as its argument at `index`."""

    def halve_weights(*a):
        return *a[:index], replace(a[index], weight=0.5 * a[index].weight), *a[index + 1 :]

    patch_arguments(monkeypatch, owner, name, halve_weights)


def reload_module(monkeypatch, importer, name):
    """Give `importer` a new copy of a module, whose kernels are compiled with a test's changes."""
    spec = getattr(importer, name).__spec__
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(importer, name, module)
    return module


def compute_normal_log_density(y, mean, precision=1.0):
    """Return the log density, summed over the observations y, which run along the last axis."""
    mean, precision = (x[:, None] if np.ndim(x) == 1 else x for x in (mean, precision))
    return (0.5 * np.log(precision) - 0.5 * precision * (np.array(y) - mean) ** 2).sum(axis=-1)


def compute_poisson_log_density(y, mean):
    mean = mean[:, None] if mean.ndim == 1 else mean
    return (np.array(y) * np.log(mean) - mean).sum(axis=-1)


def draw_categories(rng, weights):
    """Return a category from 0 for each row of weights."""
    cumulative = np.cumsum(weights, axis=-1)
    return (cumulative < rng.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]).sum(
        axis=-1
    )
