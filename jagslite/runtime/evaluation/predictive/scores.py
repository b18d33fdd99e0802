"""WAIC, leave-one-out and K-fold cross-validation of a fit.

For a held-out set A and the other data T, with θ the nodes that are not integrated out,

    1 / p(y_A | y_T) = E[1 / p(y_A | y_T, θ) | y_A, y_T]    for leave-one-out, from the fit;
        p(y_A | y_T) = E[p(y_A | y_T, θ) | y_T]             for a fold, from a refit.

Each call builds a graph of its own, whose variables are numbered as in the fit's graph.
"""

import math
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from jagslite.errors import ConvergenceWarning, Error, UsageError
from jagslite.graph.build import build_graph
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats, Mask
from jagslite.results import criteria
from jagslite.results.criteria import Elpd
from jagslite.results.diagnostics import compute_rhat_from_moments
from jagslite.results.run_protocols.criteria import ObservationSelection
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.draw_evaluation import Posterior
from jagslite.runtime.evaluation.predictive.adaptive_sampling import estimate_score
from jagslite.runtime.evaluation.predictive.bridging import (
    MIN_OVERLAP,
    BridgedScore,
    estimate_along_path,
    estimate_log_ratio,
)
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.likelihood import PredictiveLikelihood
from jagslite.runtime.evaluation.predictive.observations import select_sets
from jagslite.runtime.evaluation.predictive.refitting import RefitTask, Refitter
from jagslite.runtime.evaluation.predictive.resampled_draws import resample_posterior
from jagslite.runtime.evaluation.predictive.terms import ModelTerms
from jagslite.warning_context import emit_warning

_REFITTED_TERM_BUDGET = 200_000  # refits times terms, which sets the default of `max_refits`
_REFIT_COUNT_RANGE = 10, 100
_MIN_RELIABLE_OVERLAP, _MAX_R_HAT = 20.0, 1.1
# Pareto k can miss a tail that no draw reached, which makes a score too high. So influential sets
# are refitted as well: those whose k and effective number of parameters exceed a pair below.
_STRONG_INFLUENCE, _MAX_STRONG_COUNT = (0.4, 1.0), 4
_MODERATE_INFLUENCE, _MAX_MODERATE_COUNT = (0.5, 0.25), 12
_MODERATE_COST_BUDGET = 8000  # refits times the cost of a run
_MAX_MCSE = 0.06  # of the total score; above it, a cheap model is sampled further
_EXTRA_RUN_COST_BUDGET, _MAX_EXTRA_RUN_COUNT = 4000, 4
# In a near-normal posterior, the sum of the weights has a variance of twice the number of effective
# parameters. A far larger one shows a region with a much lower likelihood, such as the plateau of a
# vague prior. The chains enter it rarely, so one run underestimates its own error.
_MAX_REGULAR_VARIANCE_RATIO, _MAX_IRREGULAR_MCSE = 5.0, 0.085
_IRREGULAR_RUN_COST_BUDGET, _MAX_IRREGULAR_RUN_COUNT = 60_000, 24
_SCORE_COST_RATIO = 30  # the sampler evaluates the density about this often for each scored draw
_MIN_COST_FOR_ADAPTIVE_SAMPLING = 10_000  # operations in one evaluation of the density


def _evaluate_fit(
    compiled: CompiledModel, posterior: Posterior, selection: ObservationSelection
) -> tuple[PredictiveLikelihood, list[str], Floats]:
    """Return the likelihood, the label of each set, and its log density as (set, chain, draw)."""
    graph = build_graph(compiled.tree, compiled.spec.data, compiled.spec.key)
    terms = ModelTerms(graph)
    labels, term_sets = select_sets(compiled, graph, terms, selection)
    likelihood = PredictiveLikelihood(terms, term_sets, posterior.read_draws)
    return likelihood, labels, likelihood.evaluate_sets(range(len(labels)), likelihood.draws)


def compute_waic(
    compiled: CompiledModel, posterior: Posterior, selection: ObservationSelection
) -> Elpd:
    _, labels, values = _evaluate_fit(compiled, posterior, selection)
    columns, limit = criteria.compute_waic_columns(values), criteria.MAX_WAIC_PENALTY
    estimate = Elpd("WAIC", pd.DataFrame(columns, labels), selection.group_by)
    cause = f"the penalty is above {limit}"
    criteria.warn_of_unreliable_rows(estimate, ~(columns["p"] <= limit), cause, "Prefer loo().")
    return estimate


def compute_loo(
    compiled: CompiledModel,
    posterior: Posterior,
    selection: ObservationSelection,
    max_refits: int | None,
    executor: Executor | None,
) -> Elpd:
    likelihood, labels, values = _evaluate_fit(compiled, posterior, selection)
    max_refits = _get_refit_limit(likelihood) if max_refits is None else max_refits
    refitter = Refitter(compiled.spec, likelihood.draws, posterior.keys, executor)
    is_decisive, cost = likelihood.flag_decisive_sets(), max(likelihood.terms.estimate_cost(), 1)
    run_cost = cost + likelihood.row_cost // _SCORE_COST_RATIO
    rng = np.random.default_rng([key % 2**64 for key in posterior.keys])
    columns = criteria.compute_loo_columns(values)
    is_retained = ~is_decisive
    is_retained[_select_refitted_sets(columns, criteria.get_max_k(values), run_cost)] = False
    penalty = float(columns["p"][is_retained].sum())
    if run_count := min(_count_extra_runs(values, is_retained, penalty, run_cost), max_refits):
        joint = Joint(build_graph(compiled.tree, compiled.spec.data, compiled.spec.key))
        if resampled := resample_posterior(joint, likelihood.draws, rng):
            values = likelihood.evaluate_sets(range(len(labels)), resampled)
        else:
            values = _append_runs(likelihood, refitter, values, run_count)
        columns = criteria.compute_loo_columns(values)
    elpd, k, max_k = columns["elpd"], columns["pareto_k"], criteria.get_max_k(values)
    k[is_decisive | np.isnan(k)] = math.inf
    sets = _select_refitted_sets(columns, max_k, run_cost)[:max_refits]
    scores: dict[int, float] = {}
    if sets and cost >= _MIN_COST_FOR_ADAPTIVE_SAMPLING:
        for index in (index for index in sets if not is_decisive[index]):
            score = estimate_score(
                likelihood.terms, likelihood.set_terms[index], likelihood.draws, rng
            )
            if score is not None:
                scores[index], k[index] = score, 0.0
    sets = [index for index in sets if index not in scores]
    tasks = [RefitTask(np.array(likelihood.set_terms[index])) for index in sets]
    fix = f"Raise `max_refits` from {max_refits}, or use `cross_validate`."
    for index, draws in zip(sets, refitter.run_refits(tasks), strict=True):
        if isinstance(draws, Error):
            fix = f"The model cannot be fitted without `{labels[index]}`: {draws.cause}."
            continue
        refitted_values = likelihood.evaluate_sets([index], draws)
        _check_convergence(refitted_values, f"`{labels[index]}`")
        direct = estimate_log_ratio(refitted_values, values[index])
        score, overlap = _refine_estimate(likelihood, refitter, index, direct, draws)
        if overlap < _MIN_RELIABLE_OVERLAP:
            fix = f"The fits with and without `{labels[index]}` have almost no draws in common."
        else:
            k[index] = 0.0
        if math.isfinite(score):
            scores[index] = score
    is_refitted = np.zeros(len(labels), bool)
    for index, score in scores.items():
        columns["p"][index] += elpd[index] - score
        elpd[index], is_refitted[index] = score, True
    table = pd.DataFrame({**columns, "is_refitted": is_refitted}, labels)
    estimate = Elpd("LOO", table, selection.group_by)
    criteria.warn_of_unreliable_rows(estimate, k > max_k, f"the Pareto k is above {max_k:.2g}", fix)
    return estimate


def _count_extra_runs(values: Floats, is_retained: Mask, penalty: float, run_cost: int) -> int:
    """Return how many more runs of the sampler the error of the sets `is_retained` needs."""
    irregular_count = min(_IRREGULAR_RUN_COST_BUDGET // run_cost, _MAX_IRREGULAR_RUN_COUNT)
    mcse = criteria.estimate_loo_mcse(values, is_retained) if irregular_count else 0.0
    if mcse > _MAX_IRREGULAR_MCSE:
        variance = criteria.sum_loo_weights(values, is_retained).var()
        if variance > _MAX_REGULAR_VARIANCE_RATIO * max(penalty, 1.0):
            return irregular_count
    max_count = min(_EXTRA_RUN_COST_BUDGET // run_cost, _MAX_EXTRA_RUN_COUNT)
    return int(min((mcse / _MAX_MCSE) ** 2, max_count))


def _append_runs(
    likelihood: PredictiveLikelihood, refitter: Refitter, values: Floats, run_count: int
) -> Floats:
    """Return `values` and those of further posterior draws, as (set, 1, draw)."""
    runs = refitter.run_refits([RefitTask(NO_NODES, replicate=i) for i in range(run_count)])
    sets = range(len(values))
    parts = [values, *(likelihood.evaluate_sets(sets, x) for x in runs if not isinstance(x, Error))]
    return np.concatenate([part.reshape(len(values), 1, -1) for part in parts], axis=2)


def _get_refit_limit(likelihood: PredictiveLikelihood) -> int:
    return int(np.clip(_REFITTED_TERM_BUDGET // len(likelihood.terms.refs), *_REFIT_COUNT_RANGE))


def _select_refitted_sets(columns: criteria.Columns, max_k: float, run_cost: int) -> list[int]:
    """Return the sets whose importance sampling may be biased, the least reliable first."""
    k, penalty = columns["pareto_k"], columns["p"]
    flagged = np.flatnonzero(k > max_k)
    order = np.argsort(-penalty, kind="stable")
    is_selected = k > max_k
    for (min_k, min_penalty), count in (
        (_STRONG_INFLUENCE, _MAX_STRONG_COUNT),
        (_MODERATE_INFLUENCE, min(_MODERATE_COST_BUDGET // run_cost, _MAX_MODERATE_COUNT)),
    ):
        is_candidate = (k > min_k) & (penalty > min_penalty) & ~is_selected
        is_selected[order[is_candidate[order]][:count]] = True
    influential = order[(is_selected & (k <= max_k))[order]]
    return [*flagged[np.argsort(-k[flagged], kind="stable")].tolist(), *influential.tolist()]


def _check_convergence(values: Floats, omitted: str) -> None:
    """Warn if a refit's chains disagree on the log densities `values`, (set, chain, draw)."""
    totals = values.sum(axis=0).round(9)
    ranks = np.sort(totals, axis=None).searchsorted(totals[:, :, None])
    r_hat = compute_rhat_from_moments(ranks.mean(axis=1), ranks.var(axis=1), totals.shape[1])[0]
    if r_hat > _MAX_R_HAT:
        message = f"The refit without {omitted} has not converged: R-hat is {r_hat:.2f}."
        emit_warning(f"{message} Its score is unreliable.", ConvergenceWarning)


def _refine_estimate(
    likelihood: PredictiveLikelihood,
    refitter: Refitter,
    index: int,
    direct: BridgedScore,
    draws: DrawTable,
) -> BridgedScore:
    """Return the estimate `direct` for set `index`, or a better one if its overlap is small."""
    if direct.overlap >= MIN_OVERLAP * min(likelihood.draws.row_count / 2000, 1):
        return direct
    terms = np.array(likelihood.set_terms[index])
    tables = {0.0: draws, 1.0: likelihood.draws}
    path = _bridge_powers(likelihood, refitter, RefitTask(terms, terms), tables)
    return max(direct, path, key=lambda estimate: estimate.overlap)


def _bridge_powers(
    likelihood: PredictiveLikelihood,
    refitter: Refitter,
    task: RefitTask,
    tables: dict[float, DrawTable],
) -> BridgedScore:
    """Return the score of `task.tempered_terms`. `tables` holds the draws for some powers."""
    total = Expr(likelihood.terms.dag, likelihood.terms.refs[task.tempered_terms][None]).sum()

    def sample_power(power: float) -> Floats:
        draws = tables.get(power) or next(refitter.run_refits([task._replace(power=power)]))
        if isinstance(draws, Error):
            raise draws
        values = draws.evaluate_rows(total).ravel()
        return np.where(np.isnan(values), -math.inf, values)

    try:
        return estimate_along_path(sample_power)
    except Error:
        return BridgedScore(-math.inf, 0.0)


def cross_validate(
    compiled: CompiledModel,
    posterior: Posterior,
    selection: ObservationSelection,
    fold_count: int,
    seed: int,
    executor: Executor | None,
) -> Elpd:
    likelihood, labels, values = _evaluate_fit(compiled, posterior, selection)
    if len(labels) < 2:
        raise UsageError("cross-validation needs at least two observations or groups")
    fold_count, folds = min(fold_count, len(labels)), np.empty(len(labels), np.int64)
    # The folds depend only on the labels, which models may list in different orders.
    folds[np.argsort(labels)] = np.random.default_rng(seed).permutation(len(labels)) % fold_count
    members = [np.flatnonzero(folds == fold).tolist() for fold in range(fold_count)]
    tasks = [RefitTask(np.flatnonzero(np.isin(likelihood.term_sets, sets))) for sets in members]
    refitter = Refitter(compiled.spec, likelihood.draws, posterior.keys, executor)
    elpd, is_unreliable = np.empty(len(labels)), np.zeros(len(labels), bool)
    bridge_count = 0
    for fold, (sets, draws) in enumerate(zip(members, refitter.run_refits(tasks), strict=True), 1):
        if isinstance(draws, Error):
            raise type(draws)(f"without fold {fold}, {draws.cause}", draws.position, draws.fix)
        scores = likelihood.evaluate_sets(sets, draws, sets)
        _check_convergence(scores, f"fold {fold}")
        scores = scores.reshape(len(sets), -1)
        elpd[sets] = criteria.compute_log_mean(scores)
        is_unreliable[sets] = criteria.has_few_effective_draws(scores)
        for index in np.array(sets)[is_unreliable[sets]]:
            if (bridge_count := bridge_count + 1) <= fold_count:
                task = tasks[fold - 1]._replace(
                    tempered_terms=np.array(likelihood.set_terms[index])
                )
                path = _bridge_powers(likelihood, refitter, task, {0.0: draws})
                if path.overlap >= _MIN_RELIABLE_OVERLAP:
                    elpd[index], is_unreliable[index] = path.log_ratio, False
    penalty = criteria.compute_log_mean(values.reshape(len(labels), -1)) - elpd
    table = pd.DataFrame({"elpd": elpd, "p": penalty, "fold": folds + 1}, labels)
    estimate = Elpd(f"{fold_count}-fold CV", table, selection.group_by)
    criteria.warn_of_few_draws(estimate, is_unreliable)
    return estimate
