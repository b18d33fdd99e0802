"""The forward recursion, against a recursion in NumPy on the log scale."""

import numpy as np
import pytest
from scipy import special, stats

from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.library import markov_recursion
from jagslite.planner.config.individual_effects import IndividualEffectConfig
from jagslite.planner.rules import markov_sequences
from tests.planner.configuration import override_config
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    draw_categories,
    patch_arguments,
)

LENGTH = 45
RNG = np.random.default_rng(3)
Y = np.repeat([0.0, 1.5, 0.0, 1.5, 1.5], 9) + RNG.normal(size=LENGTH)
X = RNG.normal(size=LENGTH)


@pytest.fixture(autouse=True)
def accept_small_models(monkeypatch):
    override_config(monkeypatch, individual_effects=IndividualEffectConfig(min_reduction_cost=0))


def run_forward(emissions, transitions):
    """Return α for log `emissions` (..., t, state) and `transitions` (..., t − 1, from, to)."""
    alpha = [emissions[..., 0, :]]
    for t in range(1, emissions.shape[-2]):
        joint = alpha[-1][..., None] + transitions[..., t - 1, :, :]
        alpha.append(emissions[..., t, :] + np.logaddexp.reduce(joint, axis=-2))
    return np.stack(alpha, axis=-2)


def compute_log_sum(emissions, transitions, initial=0.0):
    emissions = emissions.copy()
    emissions[0] += initial
    transitions = np.broadcast_to(transitions, (len(emissions) - 1, *transitions.shape[-2:]))
    return special.logsumexp(run_forward(emissions, transitions)[-1])


def uses_recursion(compiled):
    state = compiled.planner_state
    codes = state.dag.code[np.flatnonzero(state.dag.mark_ancestors(state.terms.refs))]
    return markov_recursion.filter_states.code in codes


@pytest.mark.parametrize("seed", range(24))
def test_log_sum_and_gradient_match_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    size, length, scale = rng.integers(2, 5), rng.integers(2, 30), [1, 30, 1000][seed % 3]
    values = scale * rng.normal(size=size * length + size * size * (length - 1))
    values[rng.random(len(values)) < 0.1 * (seed % 2)] = -np.inf

    def compute_expected(values):
        emissions, transitions = np.split(values, [size * length])
        transitions = transitions.reshape(size, size, -1).transpose(2, 0, 1)
        return compute_log_sum(emissions.reshape(size, -1).T, transitions)

    dag = ExpressionGraph()
    x = Expr(dag, dag.add_variables(len(values)))
    log_sum, _ = markov_sequences._build_recursion(
        x[: size * length].reshape(size, -1), x[size * length :].reshape(size, size, -1)
    )
    assert evaluate(log_sum, x, values)[0] == pytest.approx(compute_expected(values), rel=1e-12)
    if compute_expected(values) == -np.inf:
        assert not evaluate_gradient(log_sum[0], x, values).any()
        return
    step = 1e-5 * rng.normal(size=len(values))
    expected = (compute_expected(values + step) - compute_expected(values - step)) / 2
    assert evaluate_gradient(log_sum[0], x, values) @ step == pytest.approx(expected, abs=1e-10)


def test_state_that_underflows_is_recovered_by_later_data():
    y = np.repeat([10.0, 0.0], [30, 60])
    compiled = compile_model(
        """p ~ dunif(0, 1) z[1] ~ dbern(0.5)
        for (t in 2:90) { z[t] ~ dbern(z[t - 1] + (1 - z[t - 1]) * p) }
        for (t in 1:90) { y[t] ~ dnorm(10 * z[t], 1) }""",
        y=y,
    )
    transitions = np.array([[np.log(0.7), np.log(0.3)], [-np.inf, 0]])
    expected = compute_log_sum(stats.norm.logpdf(y[:, None], [0, 10]), transitions, np.log(0.5))
    assert uses_recursion(compiled)
    assert evaluate_planned_density(compiled, p=0.3) == pytest.approx(expected, rel=1e-12)


def test_covariates_and_autoregression_in_several_sequences():
    y = np.stack([Y, Y[::-1], Y], axis=1)
    compiled = compile_model(
        """b ~ dunif(0, 1)
        for (i in 1:3) {
          z[1, i] ~ dbern(0.3)
          for (t in 2:45) {
            z[t, i] ~ dbern(ilogit(b * x[t] + z[t - 1, i]))
            y[t, i] ~ dnorm(z[t, i] + b * (y[t - 1, i] - 2 * z[t - 1, i]), 1)
          }
        }""",
        y=y,
        x=X,
    )
    previous, state, expected = np.arange(2)[:, None], np.arange(2), 0.0
    for column in y.T[:, :, None, None]:
        transitions = stats.bernoulli.logpmf(
            state, special.expit(0.4 * X[1:, None, None] + previous)
        ) + stats.norm.logpdf(column[1:], state + 0.4 * (column[:-1] - 2 * previous))
        expected += compute_log_sum(np.zeros((LENGTH, 2)), transitions, np.log([0.7, 0.3]))
    assert uses_recursion(compiled)
    assert evaluate_planned_density(compiled, b=0.4) == pytest.approx(expected, rel=1e-12)


def test_observed_states_split_a_sequence():
    matrix = np.array([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.0, 0.2, 0.8]])
    y, z = np.tile(Y, 3), np.full(3 * LENGTH, np.nan)
    z[[0, 5, 61]] = 1, 3, 2
    compiled = compile_model(
        """m ~ dunif(0, 1)
        for (t in 2:135) { z[t] ~ dcat(P[z[t - 1], ]) }
        for (t in 1:135) { y[t] ~ dnorm(m * z[t], 1) }""",
        y=y,
        z=z,
        P=matrix,
    )
    emissions = stats.norm.logpdf(y[:, None], 0.6 * np.arange(1, 4))
    emissions[np.isfinite(z)[:, None] & (z[:, None] != np.arange(1, 4))] = -np.inf
    with np.errstate(divide="ignore"):
        expected = compute_log_sum(emissions, np.log(matrix))
    assert uses_recursion(compiled)
    assert evaluate_planned_density(compiled, m=0.6) == pytest.approx(expected, rel=1e-12)


@define_case(
    """p[1] ~ dbeta(2, 6) p[2] ~ dbeta(6, 2) m ~ dnorm(1.5, 9) z[1] ~ dbern(0.5)
    for (t in 2:45) { z[t] ~ dbern(p[z[t - 1] + 1]) }
    for (t in 1:45) { y[t] ~ dnorm(m * z[t], 1) }""",
    {"z": "summed out"},
    y=Y,
)
def switching_mean(rng, count=20_000):
    p, m = rng.beta([2, 6], [6, 2], (count, 2)), rng.normal(1.5, 1 / 3, count)
    matrices = np.log(np.stack([1 - p, p], axis=2))
    emissions = -0.5 * (Y[:, None] - m[:, None, None] * np.arange(2)) ** 2
    alpha = run_forward(emissions, np.repeat(matrices[:, None], LENGTH - 1, axis=1))
    z = np.zeros((count, LENGTH), int)
    for t in reversed(range(LENGTH)):
        following = matrices[np.arange(count), :, z[:, t + 1]] if t < LENGTH - 1 else 0.0
        z[:, t] = draw_categories(rng, special.softmax(alpha[:, t] + following, axis=1))
    return special.logsumexp(alpha[:, -1], axis=1), {"p": p, "m": m, "z": z}


def test_posterior_of_parameters_and_states():
    assert uses_recursion(assert_posterior_matches(switching_mean)._compiled)


def test_transposed_transitions_are_detected(monkeypatch):
    def transpose(emissions, transitions):
        return emissions, transitions.rearrange(lambda refs: refs.swapaxes(0, 1)[::-1])

    patch_arguments(monkeypatch, markov_sequences, "_build_recursion", transpose)
    assert_posterior_differs(switching_mean)


@pytest.mark.parametrize(
    "states",
    [
        "for (t in 1:45) { z[t] ~ dbern(p) }",
        "z[1] ~ dbern(p) z[2] ~ dbern(p) "
        "for (t in 3:45) { z[t] ~ dbern(ilogit(z[t - 1] + z[t - 2] - p)) }",
        "z[1] ~ dbern(p) for (t in 2:45) { z[t] ~ dbern(ilogit(z[t - 1] - p)) } "
        "y[46] ~ dnorm(z[1] + z[45], 1)",
        "z[1] ~ dbern(p) for (t in 2:45) { z[t] ~ dbern(ilogit(z[1] - p)) }",
    ],
    ids=["independent", "second order", "cycle", "star"],
)
def test_other_dependencies_are_rejected(states):
    text = f"p ~ dunif(0, 1) {states} for (t in 1:45) {{ y[t] ~ dnorm(z[t], 1) }}"
    assert not uses_recursion(compile_model(text, y=np.append(Y, 0.0)))
