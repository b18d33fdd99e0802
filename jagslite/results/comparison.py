"""Rank models of the same observations by how well they predict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jagslite.errors import DataWarning, UsageError
from jagslite.results.draws import Names, convert_to_name_list
from jagslite.results.evidence import compare_marginal_likelihoods
from jagslite.results.fit import Fit
from jagslite.results.trace import Floats
from jagslite.warning_context import collect_warnings, emit_warning

if TYPE_CHECKING:
    import pandas as pd

    from jagslite.results.criteria import Elpd

_CRITERIA = ("loo", "waic", "dic", "marginal_likelihood")


def compare(
    *fits: Fit | Elpd | Mapping[str, Fit | Elpd] | Sequence[Fit | Elpd],
    criterion: str = "loo",
    names: Names = None,
    group_by: str | None = None,
    prior_probabilities: Sequence[float] | Mapping[str, float] | None = None,
    **named: Fit | Elpd,
) -> pd.DataFrame:
    """Rank fits of the same observations by an information criterion, or by their probability.

    Parameters
    ----------
    *fits : Fit, or a dict or list of them
        The fits. Those without a name are called "model 1", "model 2" and so on. In place of
        the fits, pass what their `loo`, `waic`, `cross_validate` or `score_data` returned.
    criterion : {"loo", "waic", "dic", "marginal_likelihood"}
        The criterion to rank by.
    names : str or list of str, optional
        The observed variables that LOO and WAIC evaluate. The default is all of them.
    group_by : str, optional
        A data column or a loop counter, whose groups LOO and WAIC leave out as a whole.
    prior_probabilities : sequence or mapping of float, optional
        For "marginal_likelihood", a positive weight for each fit. By default they are equal.
    **named : Fit
        Further fits, by name.

    Returns
    -------
    pandas.DataFrame
        A row for each fit, best first. LOO and WAIC give `elpd`, `se`, `p`, the difference
        `elpd_diff` from the best fit, its paired standard error `se_diff`, and the stacking
        `weight`. DIC gives `dic`, `deviance`, `penalty` and `dic_diff`. The marginal likelihood
        gives `log_marginal_likelihood`, its `mcse`, the `log_bayes_factor` against the best fit,
        `prior_probability` and the posterior `probability`.

    Raises
    ------
    UsageError
        If there are fewer than two fits, `criterion` is unknown, `names` is given with DIC, or
        the fits have different numbers of observations. The marginal likelihood needs equal values.

    Warns
    -----
    DataWarning
        If the fits do not observe the same values in the same order.
    """
    members = _collect_members(fits, named)
    models = {name: fit for name, fit in members.items() if isinstance(fit, Fit)}
    if criterion not in _CRITERIA:
        raise UsageError(f"`criterion` must be one of {', '.join(_CRITERIA)}, not {criterion!r}")
    if len(models) < len(members):
        scores = {name: score for name, score in members.items() if not isinstance(score, Fit)}
        has_options = any(x is not None for x in (names, group_by, prior_probabilities))
        if models or has_options or criterion not in ("loo", "waic"):
            raise UsageError("compare() takes either fits, or only scores without other arguments")
        return _compare_scores(scores)
    if group_by is not None and criterion not in ("loo", "waic"):
        raise UsageError(f"`criterion={criterion!r}` takes no `group_by`")
    if criterion == "marginal_likelihood":
        if names is not None:
            raise UsageError("the marginal likelihood covers all the data, so it takes no `names`")
        return compare_marginal_likelihoods(models, prior_probabilities)
    if prior_probabilities is not None:
        raise UsageError('`prior_probabilities` needs `criterion="marginal_likelihood"`')
    if criterion == "dic" and names is not None:
        raise UsageError("DIC covers every observed variable, so it takes no `names`")
    selected_names = None if names is None else convert_to_name_list(names)
    table = (
        _compare_by_dic(models)
        if criterion == "dic"
        else _compare_by_elpd(models, criterion, selected_names, group_by)
    )
    _check_same_data(models, selected_names)
    return table


def _collect_members(
    fits: Sequence[object], named: Mapping[str, Fit | Elpd]
) -> dict[str, Fit | Elpd]:
    from jagslite.results.criteria import Elpd

    if len(fits) == 1 and isinstance(fits[0], list | tuple):
        fits = fits[0]
    models: dict[str, Fit | Elpd] = {}
    for number, fit in enumerate([*fits, named], 1):
        is_group = isinstance(fit, Mapping) and not isinstance(fit, Fit)
        group = fit if is_group and isinstance(fit, Mapping) else {f"model {number}": fit}
        for name, member in group.items():
            if not isinstance(member, Fit | Elpd):
                raise UsageError(f"compare() takes fits, but `{name}` is a {type(member).__name__}")
            models[name] = member
    if len(models) < 2:
        raise UsageError("compare() needs at least two fits")
    return models


def _compare_by_dic(models: Mapping[str, Fit]) -> pd.DataFrame:
    import pandas as pd

    estimates = [fit.dic() for fit in models.values()]
    rows = [(estimate.dic, estimate.deviance, estimate.penalty) for estimate in estimates]
    table = pd.DataFrame(rows, index=list(models), columns=["dic", "deviance", "penalty"])
    return table.assign(dic_diff=table["dic"] - table["dic"].min()).sort_values("dic")


def _compare_by_elpd(
    models: Mapping[str, Fit], criterion: str, names: list[str] | None, group_by: str | None
) -> pd.DataFrame:
    scores = {}
    for name, fit in models.items():
        with collect_warnings() as caught:
            compute_score = fit.loo if criterion == "loo" else fit.waic
            scores[name] = compute_score(names, group_by=group_by)
        for message, category in caught:
            emit_warning(f"In `{name}`: {message}", category)
    return _compare_scores(scores)


def _compare_scores(models: Mapping[str, Elpd]) -> pd.DataFrame:
    import pandas as pd

    from jagslite.results.criteria import compute_sum_standard_error

    estimates = list(models.values())
    if len({each.method for each in estimates}) > 1:
        methods = ", ".join(f"`{name}` by {each.method}" for name, each in models.items())
        emit_warning(f"The models are scored by different methods: {methods}.")
    terms = [estimate.pointwise["elpd"] for estimate in estimates]
    if len({len(each) for each in terms}) > 1:
        counts = ", ".join(f"{n} has {len(each)}" for n, each in zip(models, terms, strict=True))
        raise UsageError(
            f"the fits score different numbers of observations: {counts}",
            fix="Fit them to the same data, or choose the response with `names=`.",
        )
    # Models may list the same variables in different orders.
    order = terms[0].index
    pointwise = np.array([each[order] if order.isin(each.index).all() else each for each in terms])
    differences = pointwise - pointwise[pointwise.sum(axis=1).argmax()]
    columns = {
        "elpd": [estimate.elpd for estimate in estimates],
        "se": [estimate.se for estimate in estimates],
        "p": [estimate.p for estimate in estimates],
        "elpd_diff": differences.sum(axis=1),
        "se_diff": [compute_sum_standard_error(row) for row in differences],
        "weight": _compute_stacking_weights(pointwise),
    }
    return pd.DataFrame(columns, index=list(models)).sort_values("elpd", ascending=False)


def _compute_stacking_weights(pointwise: Floats) -> Floats:
    """Return the w that maximises Σᵢ log Σₖ wₖ exp(elpdₖᵢ) (Yao et al., 2018)."""
    from scipy.optimize import minimize

    density = np.exp(pointwise - pointwise.max(axis=0))

    # With Σw as a penalty, the optimum lies on the simplex without a constraint.
    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        mixture = weights @ density
        return weights.sum() - np.log(mixture).mean(), 1 - (density / mixture).mean(axis=1)

    count = len(density)
    start, bounds = np.full(count, 1 / count), [(1e-12, None)] * count
    weights: Floats = minimize(compute_loss, start, jac=True, bounds=bounds, tol=1e-13).x
    return np.asarray(np.round(weights / weights.sum(), 6))


def _check_same_data(models: Mapping[str, Fit], names: list[str] | None) -> None:
    selected_names = None if names is None else {name.partition("[")[0].strip() for name in names}

    def get_observed_values(fit: Fit) -> Floats:
        observed = fit.run.get_observed_values() if fit.run else {}
        parts = [
            np.ravel(observed[n])
            for n in sorted(observed)
            if selected_names is None or n in selected_names
        ]
        joined: Floats = np.concatenate([np.empty(0), *parts])
        return joined[~np.isnan(joined)]

    (first_name, first), *others = (
        (name, get_observed_values(fit)) for name, fit in models.items()
    )
    for name, other in others:
        if other.shape != first.shape or not np.allclose(other, first, rtol=1e-6, atol=0):
            emit_warning(
                f"`{first_name}` and `{name}` do not observe the same values in the same order. "
                "Scores of different data, such as y and log(y), cannot be compared.",
                DataWarning,
            )
