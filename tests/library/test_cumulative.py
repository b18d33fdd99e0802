"""`dcat` with differences of a distribution function keeps its density and its support."""

import numpy as np
import pytest
from scipy import special

from jagslite.ir.functions import require_nonnegative
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density

X = np.linspace(-2, 2, 60)
Y = np.resize([1, 2, 4], 60)  # category 3 is never observed, but its weight must not be negative
LINKS = {"ilogit": special.expit, "phi": special.ndtr, "icloglog": lambda u: -np.expm1(-np.exp(u))}
PREDICTORS = {
    "c[k] - a * x[i]": lambda a, c: c - a * X[:, None],
    "a * (c[k] - x[i])": lambda a, c: a * (c - X[:, None]),
    "c[k] + a * x[i] * k": lambda a, c: c + a * X[:, None] * np.arange(1, 4),
}


def compile_ordinal_model(link, predictor, last_weight="1 - F[i, 3]"):
    text = f"""a ~ dunif(-0.5, 0.5)
    for (k in 1:3) {{ c[k] ~ dunif(-2, 2) }}
    for (i in 1:60) {{
      for (k in 1:3) {{ F[i, k] <- {link}({predictor}) }}
      p[i, 1] <- F[i, 1]
      for (k in 2:3) {{ p[i, k] <- F[i, k] - F[i, k - 1] }}
      p[i, 4] <- {last_weight}
      y[i] ~ dcat(p[i, ])
    }}"""
    return compile_model(text, x=X, y=Y)


@pytest.mark.parametrize("total", [1, 2])
@pytest.mark.parametrize("predictor", PREDICTORS)
@pytest.mark.parametrize("link", LINKS)
def test_density_and_support_match_the_weights(link, predictor, total):
    compiled = compile_ordinal_model(link, predictor, f"{total} - F[i, 3]")
    rng = np.random.default_rng(0)
    for trial in range(12):
        a, c = rng.uniform(-0.3, 0.3), np.sort(rng.uniform(-1.5, 1, 3))
        c = c[[0, 2, 1]] if trial % 3 == 0 else c
        weights = np.diff(LINKS[link](PREDICTORS[predictor](a, c)), prepend=0, append=total)
        actual = evaluate_planned_density(compiled, a=a, c=c)
        if (weights < 0).any():
            assert not actual > -np.inf
        else:
            expected = np.log(weights[np.arange(60), Y - 1] / total).sum() - 3 * np.log(4)
            assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("predictor", list(PREDICTORS)[:2])
def test_observations_have_common_constraints_and_keep_nuts(predictor):
    state = compile_ordinal_model("phi", predictor).planner_state
    assert (state.terms.codes == require_nonnegative.code).sum() == 2
    assert [assignment.label for assignment in state.assignments] == ["NUTS"]
