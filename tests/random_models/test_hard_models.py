import numpy as np
import pytest

import jagslite
from tests.random_models import fuzz, hard_cases
from tests.random_models.hard_cases import HardCase, Marginal, Outcome, check_hard_case
from tests.random_models.hard_generator import FAMILIES, generate_hard_case


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 8, 10, 13, 14, 16, 318, 567])
def test_default_settings_match_the_exact_marginals(seed):
    case = generate_hard_case(seed)
    outcome, messages = check_hard_case(case, seed, cores=1)
    assert outcome is Outcome.RIGHT, (case.text, messages)


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_a_finer_grid_gives_the_same_reference(seed):
    coarse, fine = generate_hard_case(seed), generate_hard_case(seed, resolution=2)
    assert coarse.text == fine.text
    for name, marginal in coarse.marginals.items():
        cuts, actual = marginal.compute_distribution_function()
        expected = np.interp(cuts, *fine.marginals[name].compute_distribution_function())
        np.testing.assert_allclose(actual, expected, atol=hard_cases.PROBABILITY_TOLERANCE / 3)


def build_indicator_case(expected_probability):
    """The posterior probability of z = 1 is 0.8."""
    marginal = Marginal(np.arange(2), np.log([1 - expected_probability, expected_probability]))
    return HardCase("z ~ dbern(0.5)\ny ~ dbern(0.2 + 0.6 * z)", {"y": 1}, {"z": marginal})


def test_each_outcome_is_recognized():
    assert check_hard_case(build_indicator_case(0.8), 1) == (Outcome.RIGHT, [])
    assert check_hard_case(build_indicator_case(0.7), 1)[0] is Outcome.WRONG_WITHOUT_WARNING
    assert check_hard_case(build_indicator_case(0.2), 1, draws=20)[0] is Outcome.WRONG_WITH_WARNING
    outcome, messages = check_hard_case(build_indicator_case(0.8)._replace(data={"y": 2}), 1)
    assert outcome is Outcome.ERROR
    assert messages[0].startswith(jagslite.DataError.__name__)


def test_the_counts_are_printed(capfd):
    assert not fuzz.check_hard_models(range(1, 3), cores=1)
    expected = "total: 2 right, 0 wrong with a warning, 0 wrong without a warning, 0 error"
    assert expected in capfd.readouterr().out
