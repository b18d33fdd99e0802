"""Comparisons of jagslite with the reference evaluator, with its Gibbs plan, and with JAGS."""

import warnings
from typing import NamedTuple

import numpy as np

import jagslite
from jagslite import data as data_files
from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.density.log_density import LogDensity
from jagslite.graph.build import build_graph
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.language import parse_text
from jagslite.results.diagnostics import compute_mean_ess
from tests.random_models import jags
from tests.random_models.evaluator import Points, UnrolledModel

_POINT_COUNT = 8
_MAX_MONITORED_ELEMENTS = 16
_PARTICLE_COUNTS = (3000, 20_000, 150_000)  # tried in turn, until enough draws are effective
_MAX_PARTICLE_VALUES = 30_000_000  # particles times nodes
_MIN_ESS = 100
_MAX_Z_SCORE = 5.0
_MIN_ERROR_IN_DRAWS = 2.0  # an event that one method never draws has no standard error
REFERENCE = "sequential Monte Carlo"
SAMPLE_SIZE_MULTIPLIERS = (1, 8, 40)  # a difference counts only if longer runs confirm it


def _collect_nodes(model, factors):
    return {
        model.node_by_element[f.array.name, np.unravel_index(element, f.array.refs.shape)]
        for f in factors
        for element in f.elements.ravel()
    }


def _draw_test_points(model, case, rng):
    """Return the true values, prior draws, and mixtures and shifts of both, often invalid."""
    prior, given = Points(model, {}, rng, _POINT_COUNT), {}
    for node in model.nodes:
        if not node.is_random or model.has_data(node):
            continue
        true_values = np.array([case.inits[name][index] for name, index in node.elements])[:, None]
        drawn = prior.get_node_values(node).reshape(len(true_values), -1)
        replaced = rng.random(_POINT_COUNT) < np.linspace(0, 1, _POINT_COUNT) ** 3
        values = np.where(replaced & np.isfinite(drawn).all(axis=0), drawn, true_values)
        if not node.shape and rng.random() < 3 / len(model.nodes):
            values[:, rng.integers(1, _POINT_COUNT)] += rng.choice([-2, -1, 1, 2])
        given.update(zip(node.elements, values, strict=True))
    return given


def find_density_errors(case, seed):
    model = UnrolledModel(case.text, case.data)
    graph = build_graph(parse_text(case.text), data_files.load(case.data), 0)
    joint, dag = Joint(graph), graph.dag
    given = _draw_test_points(model, case, np.random.default_rng(seed))
    forward, censored = _collect_nodes(model, joint.forward), _collect_nodes(model, joint.censored)
    expected = Points(model, given, count=_POINT_COUNT).compute_log_joint(forward, censored)

    refs = np.array([graph.arrays[name].refs[index] for name, index in given])
    values = np.array(list(given.values()))
    is_counted = np.array(
        [model.node_by_element[element] not in forward | censored for element in given]
    )
    low, high = (end[:, None] for end in dag.get_bounds(refs))
    # Samplers keep variables within their ranges, so the density need not check them.
    is_outside = ((values < low) | (values > high + 1e-12))[is_counted].any(axis=0)
    variables, first = np.unique(refs, return_index=True)
    is_symbolic = Expr(dag, variables).is_symbolic
    terms, errors = LogDensity.from_joint(joint).terms, []
    for k in range(_POINT_COUNT):
        actual = evaluate(
            terms.build_sum(), Expr(dag, variables[is_symbolic]), values[first[is_symbolic], k]
        )
        actual = actual[0] + terms.offset
        actual = actual if np.isfinite(actual) and not is_outside[k] else -np.inf
        underflows = max(actual, expected[k]) < expected[0] - 25  # SciPy's tails underflow first
        if not (
            np.isclose(actual, expected[k], rtol=1e-6, atol=1e-6)
            or (underflows and actual > -np.inf)
        ):
            errors.append(f"the log density at point {k} is {actual:.8g}, not {expected[k]:.8g}")
    inputs = Expr(dag, variables[is_symbolic])
    return errors + _find_gradient_errors(
        terms.build_sum(), inputs, values[first[is_symbolic], 0], seed
    )


def _find_gradient_errors(total, inputs, point, seed):
    """Compare the gradient with a central difference along one random direction."""
    direction = np.random.default_rng(seed).standard_normal(len(point))
    direction *= (point != np.rint(point)) * np.minimum(np.abs(point), np.abs(1 - point))
    actual = np.sum(evaluate_gradient(total, inputs, point) * direction, where=direction != 0)
    above, below = (evaluate(total, inputs, point + step * direction)[0] for step in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    if np.isfinite(expected) and not np.isclose(actual, expected, rtol=1e-4, atol=1e-4):
        return [f"the directional derivative is {actual:.6g}, not {expected:.6g}"]
    return []


def _count_effective_ancestors(weights, ancestors):
    return 1 / np.sum(np.bincount(ancestors, weights) ** 2)


class Draws(NamedTuple):
    values: np.ndarray  # (quantity, chain, draw)
    weights: np.ndarray | None = None
    ancestors: np.ndarray | None = None  # of each weighted draw, before any resampling

    def compute_moments(self, center, scale):
        """Return means, squared standard errors and an ESS of bounded location and spread."""
        location = np.arctan((self.values - center[:, None, None]) / scale[:, None, None])
        measures = np.concatenate([location, location**2])
        if self.weights is None:
            ess = np.fmin(compute_mean_ess(measures), measures[0].size)
            return measures.mean(axis=(1, 2)), measures.var(axis=(1, 2)) / ess, measures[0].size
        means = measures[:, 0] @ self.weights
        # Draws with one ancestor are dependent, so their deviations add (Chan and Lai 2013).
        deviations = (measures[:, 0] - means[:, None]) * self.weights
        squared_errors = np.array(
            [np.sum(np.bincount(self.ancestors, row) ** 2) for row in deviations]
        )
        return means, squared_errors, _count_effective_ancestors(self.weights, self.ancestors)


def _select_elements(model, rng):
    """Return unknown elements to monitor, from as many different arrays as possible."""
    by_name = {}
    for element in model.node_by_element:
        if np.isnan(model.get_datum(element)):
            by_name.setdefault(element[0], []).append(element)
    ranked = [
        (rank, element)
        for members in by_name.values()
        for rank, element in zip(rng.permutation(len(members)), members, strict=True)
    ]
    return [element for _, element in sorted(ranked)[:_MAX_MONITORED_ELEMENTS]]


def _sample_with_plan(case, elements, samplers, seed, multiplier):
    model = jagslite.Model(
        case.text, case.data, chains=2, seed=seed, samplers=samplers, cores=1, progress=False
    )
    model.update(450 if multiplier == 1 else 1700)
    joint = model._compiled.joint
    has_deviance = bool(joint.observed or joint.build_pointwise_log_likelihood())
    names = [*dict.fromkeys(name for name, _ in elements), *["deviance"] * has_deviance]
    fit = model.sample(500 * min(multiplier, 8), names, thin=max(multiplier // 8, 1), check=False)
    arrays = {name: np.atleast_3d(fit[name]) for name in names}
    values = [arrays[name][(..., *index)] for name, index in elements]
    return Draws(np.stack([*values, fit["deviance"] if has_deviance else np.zeros_like(values[0])]))


def _sample_with_gibbs(case, elements, seed, multiplier):
    """Return the draws of the Gibbs plan, or None if an observed sum makes it reducible."""
    try:
        return _sample_with_plan(case, elements, "gibbs", seed, multiplier)
    except jagslite.Error as error:
        if "no sampler can move" not in str(error):
            raise
    return None


def _sample_reference(model, elements, rng, multiplier):
    """Sample by sequential Monte Carlo on the reference evaluator; None if too few draws count."""
    for count in _PARTICLE_COUNTS:
        count *= multiplier
        if count * len(model.nodes) > _MAX_PARTICLE_VALUES:
            break
        points = Points(model, {}, rng, count)
        if (result := points.condition_on_data()) is None:
            continue
        weights, ancestors = result
        if _count_effective_ancestors(weights, ancestors) > _MIN_ESS:
            columns = [*map(points.get_element, elements), points.compute_deviance()]
            values, kept = np.stack([np.broadcast_to(x, count) for x in columns]), weights > 0
            return Draws(values[:, None, kept], weights[kept], ancestors[kept])
    return None


def _is_reducible(run, planned):
    """Return whether a chain misses a discrete value that the `planned` chains often take.

    Single-site updates cannot cross the structural zeros of a latent Markov sequence.
    """
    if run.weights is not None or run is planned:
        return False
    for chains, draws in zip(run.values, planned.values, strict=True):
        values, counts = np.unique(draws, return_counts=True)
        common = values[(counts > 0.05 * draws.size) & (values == np.rint(values))]
        if len(values) > 1 and not all(np.isin(common, chain).all() for chain in chains):
            return True
    return False


def compare_runs(labels, runs):
    """Return a message for each of `runs` that differs from the first."""
    (_, first), *others = runs.items()
    flat = first.values.reshape(len(labels), -1)
    lower, center, upper = np.quantile(flat, [0.1, 0.5, 0.9], axis=1)
    scale = np.where(upper - lower > 1e-6, (upper - lower) / 2, 1.0)
    mean, squared_error, count = first.compute_moments(center, scale)
    errors = []
    for name, other in others:
        other_mean, other_squared_error, other_count = other.compute_moments(center, scale)
        min_error = _MIN_ERROR_IN_DRAWS / min(count, other_count)
        z = np.abs(mean - other_mean) / np.sqrt(squared_error + other_squared_error + min_error**2)
        if not z.max() < _MAX_Z_SCORE:
            k = np.argmax(z) % len(labels)
            other_average = np.average(other.values[k].ravel(), weights=other.weights)
            errors.append(
                f"{labels[k]} is {z.max():.1f} standard errors from {name} "
                f"(means {flat[k].mean():.4g} and {other_average:.4g})"
            )
    return errors


def find_posterior_errors(case, seed, with_jags=False):
    """Return the errors, and the methods that the default plan was compared with."""
    model, rng = UnrolledModel(case.text, case.data), np.random.default_rng(seed)
    elements = _select_elements(model, rng)
    labels = [f"{name}{[int(i) + 1 for i in index]}" for name, index in elements] + ["deviance"]
    for multiplier in SAMPLE_SIZE_MULTIPLIERS:
        runs = {
            "planned": _sample_with_plan(case, elements, None, seed + multiplier, multiplier),
            "gibbs": _sample_with_gibbs(case, elements, seed + multiplier + 100, multiplier),
            REFERENCE: _sample_reference(model, elements, rng, multiplier),
        }
        if (
            with_jags
            and (jags_draws := jags.sample_with_jags(case, elements, seed, multiplier)) is not None
        ):
            # JAGS leaves censored nodes out of its deviance, so jagslite's is used.
            runs["JAGS"] = Draws(np.concatenate([jags_draws, runs["planned"].values[-1:]]))
        runs = {
            name: run
            for name, run in runs.items()
            if run is not None and not _is_reducible(run, runs["planned"])
        }
        if not (errors := compare_runs(labels, runs)):
            break
    return errors, list(runs)[1:]


def check_case(case, seed, with_jags=False):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", jagslite.errors.JagsliteWarning)
        errors, methods = find_posterior_errors(case, seed, with_jags)
        return find_density_errors(case, seed) + errors, methods
