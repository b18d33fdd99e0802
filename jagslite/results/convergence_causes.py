"""Heuristics that infer the probable cause of non-convergence from the draws."""

from collections.abc import Callable, Sequence

import numpy as np

from jagslite.results.diagnostics import compute_mean_ess
from jagslite.results.draws import Element
from jagslite.results.trace import Floats

_MAX_LISTED_NAMES = 5
_MIN_CHAIN_ESS = 20  # for one chain to count as mixing well
_MIN_ESS_RATIO = 5  # of a derived quantity to its elements, for it to count as mixing better

# Returns the labels of the nodes that the model reads only in combination. The draws cannot tell
# these from nodes that are identified but strongly correlated.
RedundancyFinder = Callable[[], list[str]]


def explain_nonconvergence(
    elements: Sequence[Element], find_redundant_nodes: RedundancyFinder = list
) -> list[str]:
    """Return a list of one message, with the probable cause for `elements` and a remedy."""
    finite = [element for element in elements if np.isfinite(element.values).all()]
    with np.errstate(all="ignore"):
        for detect_cause in (
            _detect_stuck_chain,
            _detect_label_switching,
            _detect_stuck_discrete_node,
            _detect_separate_modes,
            lambda finite: _detect_ridge(finite, find_redundant_nodes()),
        ):
            if finite and (message := detect_cause(finite)):
                return [message]
    return ["The chains move slowly: increase `warmup` and `draws`, or pass `ess=400`."]


def format_name_list(names: Sequence[str], total: int | None = None) -> str:
    """Return the first few `names` as an English list, with the rest of `total` counted."""
    shown = [f"`{name}`" for name in names[:_MAX_LISTED_NAMES]]
    if (total or len(names)) > len(shown):
        shown.append(f"{total - len(shown)} more" if total else "others")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _detect_stuck_chain(elements: Sequence[Element]) -> str | None:
    for name, values in elements:
        stuck = np.flatnonzero(np.ptp(values, axis=1) == 0) + 1
        is_discrete = (values == np.round(values)).all()
        if len(stuck) and not is_discrete:
            subject = f"Chain {stuck[0]} is" if len(stuck) == 1 else f"{len(stuck)} chains are"
            return (
                f"{subject} stuck: `{name}` never changes there. Try other initial values, "
                "and look for a prior or a constraint that fixes its value."
            )
    return None


def _detect_stuck_discrete_node(elements: Sequence[Element]) -> str | None:
    for name, values in elements:
        is_constant = np.ptp(values, axis=1) == 0
        if is_constant.all() or (is_constant.any() and len(elements) == 1):
            return (
                f"The discrete node `{name}` is stuck: it never changes in {is_constant.sum()} of "
                f"the {len(values)} chains, so its draws do not show its probabilities. Try "
                '`samplers="tempering"`, or give the nodes that depend on it less vague priors.'
            )
    return None


def _detect_label_switching(elements: Sequence[Element]) -> str | None:
    """Return a message if one variable's elements mix well once sorted within each draw."""
    groups: dict[str, list[Element]] = {}
    for element in elements:
        groups.setdefault(element.name.partition("[")[0].rstrip("0123456789"), []).append(element)
    for group in groups.values():
        if len(group) < 2:
            continue
        draws = np.stack([values for _, values in group])
        ordered = np.sort(draws, axis=0)
        # Sorting also reduces the variance of a pair (a, −a), but does not improve its mixing.
        is_narrower = ordered.var(axis=(1, 2)).sum() < 0.5 * draws.var(axis=(1, 2)).sum()
        if is_narrower and _has_better_mixing(ordered, draws):
            return (
                "This looks like label switching: "
                f"{format_name_list([name for name, _ in group])} swap "
                "values. Order them in the model, for example with sort(), or monitor "
                "quantities that do not depend on their order."
            )
    return None


def _detect_ridge(elements: Sequence[Element], redundant_nodes: list[str]) -> str | None:
    """Return a message if the posterior is long and narrow, and say whether the model is why."""
    first, second, combination = _find_correlated_pair(elements) or ("", "", "")
    is_pair_redundant = first in redundant_nodes and second in redundant_nodes
    names = [name for name, _ in elements if name in redundant_nodes]
    if len(names) > 1:
        names = [first, second] if is_pair_redundant else names
        return (
            f"{format_name_list(names)} are unidentified: the data fix "
            f"{f'their {combination}' if is_pair_redundant else 'a combination of them'} but not "
            "each one. Drop or fix one of them, or give it an informative prior."
        )
    if combination:
        return (
            f"The chains move slowly because `{first}` and `{second}` are strongly correlated: "
            f"their {combination} varies much less than they do. Increase `warmup` and `draws`, "
            "or give one of them an informative prior."
        )
    return None


def _find_correlated_pair(elements: Sequence[Element]) -> tuple[str, str, str] | None:
    """Return the names of two elements that mix poorly, and of a combination that mixes well."""
    if len(elements) < 2:
        return None
    draws = np.stack([values for _, values in elements])
    for use_logs in (False, True):
        scaled = np.log(np.abs(draws)) if use_logs else draws
        correlation = np.nan_to_num(np.triu(np.corrcoef(scaled.reshape(len(draws), -1)), 1))
        variable_names = np.array([name.partition("[")[0] for name, _ in elements])
        # Effects confounded with an intercept are positively correlated. Ignore those pairs.
        correlation[(variable_names[:, None] == variable_names) & (correlation > 0)] = 0
        for sign, kinds in ((-1, ("sum", "product")), (1, ("difference", "ratio"))):
            i, j = divmod(int(np.argmax(sign * correlation)), len(draws))
            combined = scaled[i] - sign * scaled[j]
            # A constant combination, such as the sum of a simplex, is a definition and no cause.
            has_small_variance = (
                1e-20 < combined.var() / scaled[[i, j]].var(axis=(1, 2)).min() < 0.05
            )
            if (
                sign * correlation[i, j] > 0.95
                and has_small_variance
                and _has_better_mixing(combined[None], scaled[[i, j]])
            ):
                return elements[i].name, elements[j].name, kinds[use_logs]
    return None


def _detect_separate_modes(elements: Sequence[Element]) -> str | None:
    for name, values in elements:
        ess_by_chain = compute_mean_ess(values[:, None])
        are_separated = values.mean(axis=1).std() > np.median(values.std(axis=1))
        # One chain may be lost in a flat region while the others mix well.
        if are_separated and (ess_by_chain > _MIN_CHAIN_ESS).mean() > 0.7:
            return (
                f"The chains mix well, but at different values of `{name}`: the posterior may have "
                "several modes. More draws are unlikely to help: look at fit.plot(), and try "
                '`samplers="tempering"`.'
            )
    return None


def _has_better_mixing(derived: Floats, original: Floats) -> bool:
    return bool(compute_mean_ess(derived).min() > _MIN_ESS_RATIO * compute_mean_ess(original).min())
