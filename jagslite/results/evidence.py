"""Marginal likelihoods, Bayes factors and the posterior probabilities of models.

P(Mₖ | y) ∝ P(Mₖ) · p(y | Mₖ)        (Kass and Raftery 1995, "Bayes factors")
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.errors import ConvergenceWarning, LimitError, UsageError
from jagslite.results.fit import Fit
from jagslite.results.methods.evidence import DEFAULT_MCSE
from jagslite.results.trace import Floats
from jagslite.warning_context import emit_warning

if TYPE_CHECKING:
    import pandas as pd

    from jagslite.results.run_protocols import Run
    from jagslite.results.run_protocols.evidence import Observations

_METHODS = "auto", "bridge", "stepping_stone"
_WARNING_MCSE = 0.05


@dataclass(frozen=True)
class MarginalLikelihood:
    """An estimate of p(data), as `Fit.estimate_marginal_likelihood` returns it.

    Attributes
    ----------
    log_value : float
        The natural logarithm of the marginal likelihood.
    mcse : float
        The Monte Carlo standard error of `log_value`.
    method : str
        "exact", "bridge sampling", "annealed bridge sampling" or "stepping-stone sampling".
    """

    log_value: float
    mcse: float
    method: str

    @property
    def value(self) -> float:
        """The marginal likelihood itself, which underflows to 0 for a large data set."""
        return _exponentiate(self.log_value)

    def __str__(self) -> str:
        return f"log marginal likelihood {self.log_value:.3f} ± {self.mcse:.3f} ({self.method})"


@dataclass(frozen=True)
class BayesFactor:
    """An estimate of the ratio of two marginal likelihoods.

    Attributes
    ----------
    log_value : float
        The natural logarithm of the Bayes factor.
    mcse : float
        The Monte Carlo standard error of `log_value`, which is the relative error of `value`.
    numerator, denominator : str
        The two hypotheses. A `value` above 1 favours the first.
    """

    log_value: float
    mcse: float
    numerator: str
    denominator: str

    @property
    def value(self) -> float:
        """The Bayes factor itself."""
        return _exponentiate(self.log_value)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return (
            f"Bayes factor {self.value:.3g} for {self.numerator} against {self.denominator} "
            f"(log {self.log_value:.3f} ± {self.mcse:.3f})"
        )


def _exponentiate(log_value: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.exp(log_value))


def estimate_marginal_likelihood(run: Run, method: str, mcse: float) -> MarginalLikelihood:
    if not isinstance(method, str) or method not in _METHODS:
        raise UsageError(f"`method` must be one of {', '.join(_METHODS)}, not {method!r}")
    result = MarginalLikelihood(*run.estimate_marginal_likelihood(method, _validate_mcse(mcse)))
    _check_precision(result.log_value, result.mcse, mcse)
    return result


def estimate_savage_dickey_ratio(run: Run, name: str, value: Any, mcse: float) -> BayesFactor:
    if not isinstance(name, str):
        raise UsageError(f"`name` must be the name of a node, not {name!r}")
    values = _convert_to_finite_array("value", value)
    log_value, error = run.estimate_log_savage_dickey_ratio(name, values, _validate_mcse(mcse))
    _check_precision(log_value, error, mcse)
    return BayesFactor(log_value, error, f"{name} = {value}", "the full model")


def _validate_mcse(mcse: object) -> float:
    if not isinstance(mcse, numbers.Real) or not 0 < float(mcse) < math.inf:
        raise UsageError(f"`mcse` must be a positive number, not {mcse!r}")
    return float(mcse)


def _convert_to_finite_array(name: str, value: Any) -> Floats:
    try:
        return np.asarray_chkfinite(value, float)
    except (TypeError, ValueError):
        raise UsageError(f"`{name}` must hold finite numbers, not {value!r}") from None


def _check_precision(log_value: float, mcse: float, requested_mcse: float) -> None:
    fix = "Sum or integrate out some latent nodes, or compare the models with `Fit.loo`."
    if not math.isfinite(log_value + mcse):
        raise LimitError("the estimators of the marginal likelihood found no finite value", fix=fix)
    if mcse > max(requested_mcse, _WARNING_MCSE):
        message = f"The log marginal likelihood has a Monte Carlo error of about {mcse:.2g}"
        emit_warning(f"{message}, as the limit on the work was reached. {fix}", ConvergenceWarning)


def compute_bayes_factor(fit_a: Fit, fit_b: Fit, *, mcse: float = DEFAULT_MCSE) -> BayesFactor:
    """Return the Bayes factor for the model of `fit_a` against that of `fit_b`.

    Parameters
    ----------
    fit_a, fit_b : Fit
        Fits of the same observations, with proper priors.
    mcse : float, default 0.01
        The Monte Carlo standard error to aim for in each log marginal likelihood.

    Returns
    -------
    BayesFactor
        The `value`, which favours `fit_a` if it is above 1, its logarithm `log_value`, and the
        standard error `mcse` of that.

    Raises
    ------
    UsageError
        If the fits observe different values, or one holds only draws.
    ModelError, LimitError
        As in `Fit.estimate_marginal_likelihood`.

    Examples
    --------
    >>> fair = jagslite.sample("model { p ~ dbeta(50, 50); y ~ dbin(p, 9) }", {"y": 8}, seed=1)
    >>> biased = jagslite.sample("model { p ~ dunif(0, 1); y ~ dbin(p, 9) }", {"y": 8}, seed=1)
    >>> round(jagslite.compute_bayes_factor(biased, fair).value, 1)
    4.8
    """
    a, b = _estimate_each({"fit_a": fit_a, "fit_b": fit_b}, mcse)
    error = 0.0 if fit_a is fit_b else math.hypot(a.mcse, b.mcse)
    return BayesFactor(a.log_value - b.log_value, error, "the first model", "the second")


def compare_marginal_likelihoods(models: Mapping[str, Fit], prior: Any) -> pd.DataFrame:
    """Return the table of `compare`. `prior` has a weight for each model, or is None."""
    import pandas as pd

    weights = _validate_prior(prior, list(models))
    estimates = _estimate_each(models, DEFAULT_MCSE)
    log_values = np.array([estimate.log_value for estimate in estimates])
    log_posterior = log_values + np.log(weights)
    columns = {
        "log_marginal_likelihood": log_values,
        "mcse": [estimate.mcse for estimate in estimates],
        "log_bayes_factor": log_values - log_values[log_posterior.argmax()],
        **({} if prior is None else {"prior_probability": weights / weights.sum()}),
        "probability": np.exp(log_posterior - np.logaddexp.reduce(log_posterior)),
    }
    return pd.DataFrame(columns, index=list(models)).iloc[np.argsort(-log_posterior, kind="stable")]


def _validate_prior(prior: Any, names: list[str]) -> Floats:
    if prior is None:
        return np.ones(len(names))
    if hasattr(prior, "keys") and set(prior.keys()) == set(names):
        prior = [prior[name] for name in names]
    elif hasattr(prior, "keys"):
        raise UsageError(f"`prior_probabilities` must have the keys {names}")
    weights = _convert_to_finite_array("prior_probabilities", prior)
    if weights.shape != (len(names),) or not (weights > 0).all():
        raise UsageError(f"`prior_probabilities` must be {len(names)} positive numbers")
    return weights


def _estimate_each(models: Mapping[str, Fit], mcse: float) -> list[MarginalLikelihood]:
    """Return the marginal likelihood of each model, if they all observe the same values."""
    data = {}
    for name, fit in models.items():
        if not isinstance(fit, Fit) or fit.run is None:
            raise UsageError(f"`{name}` must be a fit that `sample` or `load` returned")
        data[name] = fit.run.collect_evidence_data()
    first, *others = models
    for other in others:
        if not _have_same_data(data[first], data[other]):
            a, b = (_describe_observations(data[name]) for name in (first, other))
            raise UsageError(
                f"the fits have different data: `{first}` observes {a}, and `{other}` {b}",
                fix="Marginal likelihoods can be compared only for the same values on the same "
                "scale. For example, use `y ~ dlnorm(...)`, and not `dnorm` for log(y).",
            )
    return [fit.estimate_marginal_likelihood(mcse=mcse) for fit in models.values()]


def _have_same_data(a: Observations, b: Observations) -> bool:
    """Values may have other names and another order, as in a long and a wide table."""
    if a.has_custom_likelihood or b.has_custom_likelihood:
        names = a.supplied.keys() & b.supplied.keys()
        pairs = [(a.supplied[n], b.supplied[n]) for n in names if a.supplied[n].size > 1]
    else:
        x, y = (np.sort(np.concatenate([np.empty(0), *each.observed.values()])) for each in (a, b))
        pairs = [(x, y)]
    return all(x.shape == y.shape and np.allclose(x, y, 1e-6, 0, True) for x, y in pairs)


def _describe_observations(data: Observations) -> str:
    parts = (
        f"{len(x)} values of `{name}` with mean {x.mean():.4g}" for name, x in data.observed.items()
    )
    return " and ".join(parts) or "nothing"
