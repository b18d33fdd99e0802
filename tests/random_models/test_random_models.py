import numpy as np
import pytest

from jagslite.library import Distribution, random_variates
from tests.random_models import checks
from tests.random_models.generator import Case, generate_case


@pytest.mark.parametrize("seed", range(40))
def test_density_and_posterior_match_the_reference_evaluator(seed):
    case = generate_case(seed)
    errors, methods = checks.check_case(case, seed)
    assert not errors, case.text
    assert checks.REFERENCE in methods, case.text


def test_generator_is_deterministic():
    first, second = generate_case(3), generate_case(3)
    assert first.text == second.text != generate_case(4).text
    np.testing.assert_equal(first.data, second.data)


COUNTS = Case(
    "model { rate ~ dgamma(2, 1)  for (i in 1:3) { y[i] ~ dpois(rate) } }",
    {"y": np.array([1.0, 4.0, 2.0])},
    {"rate": np.array([2.0])},
)


def test_check_detects_a_density_error_common_to_both_plans(monkeypatch):
    log_density = Distribution.log_density
    monkeypatch.setattr(Distribution, "log_density", lambda self, x: 2.0 * log_density(self, x))
    errors, _ = checks.check_case(COUNTS, 1)
    assert any("log density" in error for error in errors)
    assert any(checks.REFERENCE in error for error in errors)


def test_check_detects_a_biased_sampler(monkeypatch):
    assert checks.check_case(COUNTS, 1) == ([], ["gibbs", checks.REFERENCE])
    gamma = random_variates.gamma
    monkeypatch.setattr(random_variates, "gamma", lambda *operands: 1.15 * gamma(*operands))
    assert any(checks.REFERENCE in error for error in checks.check_case(COUNTS, 1)[0])
