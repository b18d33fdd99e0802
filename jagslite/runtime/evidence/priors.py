"""Whether a model's prior is normalised, and which of its observations only constrain the prior."""

import math
from dataclasses import replace

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint, has_data
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Ints, Mask
from jagslite.library import fields, registry
from jagslite.library.adjacency import read_adjacency
from jagslite.library.elementwise import cut
from jagslite.planner.rules.tempering import has_varying_dimension
from jagslite.runtime.evaluation.likelihood_tricks import is_possible_prior, may_read_observations

_FLAT_NAMES, _TRICK_NAMES = ("dflat", "dunif"), ("dpois", "dbern", "dloglik")
_IMPROPER_FIX = "Give it a proper prior whose scale is plausible, as a Bayes factor depends on it."


def validate_joint_distribution(joint: Joint) -> None:
    """Raise unless the posterior is the joint density of one model, up to its integral."""
    dag = joint.dag
    cuts = np.flatnonzero(dag.code[: len(dag)] == cut.code)
    is_cut = dag.mark_descendants(cuts)
    for factor in joint.observed + joint.latent + joint.censored:
        if gather_mask(is_cut, _get_parent_refs(factor)).any():
            raise ModelError(
                f"`{factor.array.name}` depends on a `cut`, so the draws are not the posterior of "
                "a joint model, and there is no marginal likelihood",
                factor.relation.position,
                "Remove the `cut`, or compare the models by their predictions.",
            )
    if has_varying_dimension(joint):
        raise ModelError(
            "a random shape of `ddirch` can be 0, so the submodels have no common density",
            fix="Fit each submodel separately, and compare their marginal likelihoods.",
        )


def compute_log_prior_mass(joint: Joint) -> float:
    """Return the log integral of the priors whose densities omit a constant. Raise if infinite."""
    total = 0.0
    for factor in joint.latent:
        spec = factor.distribution.spec
        if spec.is_improper and not factor.is_mutually_bounded:
            low, high = factor.distribution.build_support_bounds()
            widths = np.broadcast_to(high.values - low.values, len(factor))
            if not (is_finite := np.isfinite(widths)).all():
                raise _build_improper_error(factor, int(is_finite.argmin()))
            total += np.log(widths).sum()
        elif spec.name == fields.RANDOM_WALK.name:
            total -= len(factor) * math.log(factor.x.shape[1])
        elif spec.name in ("car.normal", "dcar_normal"):
            total += _compute_field_log_mass(factor)
        elif not spec.can_draw and not registry.is_user_defined(spec.name):
            raise _build_improper_error(factor, 0)
    return float(total)


def _compute_field_log_mass(factor: Factor) -> float:
    """Return the log integral of a connected intrinsic field of n areas that sum to 0.

    It is −½·log(n · the product of the nonzero eigenvalues of Q), and by the matrix-tree theorem
    that product is n times any principal minor of order n − 1.
    """
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import splu

    adj, weights, num, *_ = factor.distribution.arguments
    has_flat_direction = any(map(len, fields.list_flat_directions(factor.distribution)))
    if has_flat_direction or not (weights.values > 0).all() or not factor.x.is_symbolic.all():
        raise _build_improper_error(factor, 0)
    adjacency, areas = read_adjacency(adj, num, weights, "weights"), np.flatnonzero(num.values[0])
    total = 0.0
    for row in np.broadcast_to(weights.values, (len(factor), weights.shape[1])):
        matrix = adjacency.build_matrix(row)
        minor = (diags_array(matrix.sum(axis=1)) - matrix).tocsr()[areas[1:]][:, areas[1:]]
        total -= math.log(len(areas)) + 0.5 * np.log(abs(splu(minor.tocsc()).U.diagonal())).sum()
    return total


def _build_improper_error(factor: Factor, node: int) -> ModelError:
    name = factor.distribution.spec.name
    cause = (
        f"`{factor.format_label(node)}` has the prior `{name}`, which is improper or has no known "
        "normalising constant, so the marginal likelihood is undefined"
    )
    return ModelError(cause, factor.relation.position, _IMPROPER_FIX)


def find_prior_constraints(graph: Graph) -> list[Factor]:
    """Return the factors that restrict or reweight the prior, and are not data."""
    indicators = _find_prior_indicators(graph)
    return indicators + [f for f in find_prior_tricks(graph) if f not in indicators]


def find_prior_tricks(graph: Graph) -> list[Factor]:
    """Return the zeros and ones tricks that are priors, for a parameter of other nodes."""
    dag, flat_refs = graph.dag, [NO_NODES]
    flat = [f for f in graph.factors if f.distribution.spec.name in _FLAT_NAMES]
    flat_refs += [factor.x.refs[factor.x.is_symbolic] for factor in flat]
    is_flat = dag.build_mask(np.concatenate(flat_refs))
    inputs = {}
    for factor in graph.factors:
        if factor.distribution.spec.name in _TRICK_NAMES and not _is_indicator(factor, graph):
            variables = dag.variables[dag.mark_ancestors(_get_parent_refs(factor))[dag.variables]]
            if is_possible_prior(graph, factor, len(variables), int(is_flat[variables].sum())):
                inputs[factor] = variables
    if not inputs:
        return []
    others = [f for f in graph.factors if f not in inputs]
    data = [f for f in others if _is_evidence(f) and not _is_indicator(f, graph)]
    # The arrays of a trick are the data of its flat variables, unless those have other data.
    is_informed = _mark_stochastic_ancestors(graph, data)
    for factor, variables in list(inputs.items()):
        informed_count = (is_informed[variables] & is_flat[variables]).sum()
        if informed_count < len(factor) and may_read_observations(graph, factor, arrays_only=True):
            data.append(factor)
            del inputs[factor]
    if not data and not any(may_read_observations(graph, factor) for factor in inputs):
        # The model has no data at all, and its responses are the nodes that are drawn forward.
        is_read = _mark_stochastic_ancestors(graph, list(inputs))
        data = [f for f in others if not gather_mask(is_read, f.x.refs).any()]
    is_informed = _mark_stochastic_ancestors(graph, data)
    return [factor for factor, variables in inputs.items() if is_informed[variables].any()]


def _find_prior_indicators(graph: Graph) -> list[Factor]:
    """Return the factors that restrict parameters to a region.

    They are priors that bound each other, and observations whose likelihood is 0 or 1, such as
    `one ~ dbern(step(b))`, if each variable that they read is a parameter of other data too.
    """
    candidates = [f for f in graph.factors if _is_indicator(f, graph)]
    if not candidates:
        return []
    data = [f for f in graph.factors if _is_evidence(f) and f not in candidates]
    is_informed = _mark_stochastic_ancestors(graph, data)
    dag, constraints = graph.dag, []
    for factor in candidates:
        refs = factor.x.refs.ravel() if factor.censoring_bounds else _get_parent_refs(factor)
        variables = dag.variables[dag.mark_ancestors(refs)[dag.variables]]
        # A latent value of its own, as a probit observation has, makes the factor data.
        is_on_parameters = len(variables) and is_informed[variables].all()
        is_declared = factor.is_mutually_bounded or factor.distribution.spec.name == "dconstraint"
        if is_on_parameters or is_declared:
            constraints.append(factor)
    return constraints


def _is_indicator(factor: Factor, graph: Graph) -> bool:
    """Return whether `factor` has the form of a constraint. A censored array has data, if NA."""
    name, parameters = factor.distribution.spec.name, factor.distribution.parameters
    if factor.censoring_bounds:
        return factor.is_mutually_bounded or factor.array.data is None
    if factor.x.is_symbolic.any():
        return False
    values = decode_constants(factor.array.refs)
    if np.nanmin(values) < np.nanmax(values):  # outcomes that vary are data
        return name == "dconstraint"
    if name == "dinterval":
        with_data = (f for f in graph.factors if f.array.data is not None)
        return not any(np.isin(parameters[0].refs, f.x.refs).any() for f in with_data)
    if name == "dbern":
        return bool(np.nanmin(values) == 1 and graph.dag.are_integer(parameters[0].refs).all())
    return name == "dconstraint"


def _is_evidence(factor: Factor) -> bool:
    return bool(has_data(factor).any()) or factor.censoring_bounds is not None


def _get_parent_refs(factor: Factor) -> Ints:
    return np.concatenate([NO_NODES, *(parent.refs.ravel() for parent in factor.get_parents())])


def _mark_stochastic_ancestors(graph: Graph, factors: list[Factor]) -> Mask:
    """Return a node mask of all that `factors` depend on, through the parents of latent nodes."""
    refs = np.concatenate([NO_NODES, *map(_get_parent_refs, factors)])
    mask = graph.dag.mark_ancestors(refs)
    while True:
        parents = (_get_parent_refs(f) for f in _select_nodes(graph.factors, mask))
        extended = graph.dag.mark_ancestors(np.concatenate([refs, *parents]))
        if extended.sum() == mask.sum():
            return mask
        mask = extended


def _select_nodes(factors: list[Factor], mask: Mask) -> list[Factor]:
    """Return `factors`, restricted to the nodes that have a variable in `mask`."""
    selections = (gather_mask(mask, f.x.refs).reshape(len(f), -1).any(axis=1) for f in factors)
    pairs = zip(factors, selections, strict=True)
    return [f.take(np.flatnonzero(is_selected)) for f, is_selected in pairs if is_selected.any()]


def remove_data(graph: Graph, conditions: list[Factor]) -> None:
    """Reduce `graph` to `conditions` and the priors of their ancestors."""
    others = [f for f in graph.factors if f not in conditions]
    priors = _select_nodes(others, _mark_stochastic_ancestors(graph, conditions))
    graph.factors[:] = [*conditions, *(replace(f, censoring_bounds=None) for f in priors)]
