"""The metric of NUTS whitens more groups of correlated coordinates than it has directions."""

import numpy as np
import pytest

from jagslite.mcmc.adaptation import nuts_adaptation
from jagslite.mcmc.adaptation.coordinate_groups import GroupRotation, estimate_group_rotation
from tests.reference_posterior import (
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
)

GROUP_COUNT = 70
YEARS = np.array([8.0, 9.0, 10.0, 11.0])
RESPONSES = np.random.default_rng(0).normal(size=(GROUP_COUNT, len(YEARS)))


@define_case(
    """for (i in 1:70) { a[i] ~ dnorm(0, 0.01)  b[i] ~ dnorm(0, 0.01)
      for (t in 1:4) { y[i, t] ~ dnorm(a[i] + b[i] * x[t], 1) } }""",
    {},
    draws=1500,
    y=RESPONSES,
    x=YEARS,
)
def uncentered_lines(rng):
    design = np.column_stack([np.ones(len(YEARS)), YEARS])
    covariance = np.linalg.inv(design.T @ design + 0.01 * np.eye(2))
    noise = rng.multivariate_normal(np.zeros(2), covariance, (10_000, GROUP_COUNT))
    a, b = np.moveaxis(RESPONSES @ design @ covariance + noise, 2, 0)
    return 0.0, {"a": a, "b": b}


CASE = uncentered_lines.with_samplers({"a": "nuts", "b": "nuts"}, a="NUTS")


@pytest.fixture
def use_only_nuts(configure_adaptation):
    """Enable the groups for a cheap density, without any independence proposals."""
    configure_adaptation(min_expensive_operand_count=0, gradient_fit_iterations=())


@pytest.mark.parametrize("seed", range(3))
def test_rotation_diagonalizes_the_precision_of_each_group(seed):
    rng, size = np.random.default_rng(seed), 60
    factor = np.eye(size)
    for start, end in [(0, 2), (2, 5), (5, 9), (9, 11)]:
        factor[start:end, start:end] += 3
    factor = factor[rng.permutation(size)] * 10 ** rng.uniform(-2, 2, (size, 1))
    z = rng.normal(size=(400, size))
    draws, gradients = z @ np.linalg.inv(factor), -z @ factor.T

    rotation = estimate_group_rotation(draws, gradients)

    assert [batch.indices.shape for batch in rotation.batches] == [(2, 2), (1, 3), (1, 4)]
    correlations = np.corrcoef(rotation.apply_transpose(gradients).T)
    assert np.abs(correlations - np.eye(size)).max() < 0.3
    matrix, (indices, values) = np.eye(size), rotation.list_entries()
    matrix[*indices.T] += values
    np.testing.assert_allclose(rotation.apply(draws), draws @ matrix.T, atol=1e-9)
    np.testing.assert_allclose(rotation.apply_inverse(draws @ matrix.T), draws, atol=1e-9)


def test_posterior_matches_the_closed_form(use_only_nuts, block_states):
    model = assert_posterior_matches(CASE)
    assert block_states[-1].adaptation.nuts.metric.entry_count[0] == 4 * GROUP_COUNT
    assert model.sample(100, ["a"], check=False).sample_statistics["tree_depth"].mean() < 3.5


def test_trajectories_are_long_without_groups(use_only_nuts, monkeypatch):
    monkeypatch.setattr(nuts_adaptation, "estimate_group_rotation", lambda *_: GroupRotation())
    model = CASE.build_model()
    model.update(1000)
    assert model.sample(100, ["a"], check=False).sample_statistics["tree_depth"].mean() > 4.5


def test_restored_chain_continues(use_only_nuts):
    assert_restored_chain_continues(CASE.build_model(), warmup_steps=(0, 30, 30, 50))
