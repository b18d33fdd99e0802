"""Whether a discrete node that never changes should have changed.

Given all other nodes, such a node's conditional probability is always close to 1, so that alone
shows nothing. Its continuous neighbours θ are therefore integrated out by Laplace's method,

    log p(k) ≈ log p(k, θ̂ₖ) − ½ log |Hₖ| + constant.

The node is stuck if another value is probable by this measure, but not given the current θ.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Registers
from jagslite.density.checks.node_densities import Evaluator, NodeDensities, collect_variables
from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.log_density import LogDensity
from jagslite.density.transform import Transform
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import Terms
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.numerics.optimization import maximize_lbfgs

_MAX_ALTERNATIVES = 4  # values of one node, the nearest first
_MIN_BARRIER = 10.0  # a sampler crosses a smaller drop of the log density within a few runs
_MAX_LOG_ODDS = 5.0  # against a value that matters, which then has over 0.5% of the probability
_MAX_NEIGHBORS = 200
_HESSIAN_STEP, _MIN_CURVATURE = 1e-5, 1e-12


class Change(NamedTuple):
    variable: int
    value: float


def list_blocked_changes(
    latent: LatentNodes, terms: Terms, position: Floats, variables: Ints
) -> list[Change]:
    """Return the changes of `variables` that the current values of continuous nodes may prevent."""
    dag = terms.dag
    evaluator = Evaluator(dag, terms.select_dependent(variables).build_sum().refs, position)
    parents = [
        parent.refs.ravel()
        for factor in latent.factors
        if not factor.distribution.spec.discrete
        for parent in factor.get_parents()
    ]
    may_set_support = dag.mark_ancestors(np.concatenate([variables[:0], *parents]))
    current, changes = evaluator.evaluate()[0], []
    for variable, x in zip(variables, position[dag.get_state_indices(variables)], strict=True):
        values = x + np.outer(np.arange(1, _MAX_ALTERNATIVES + 1), [-1, 1]).ravel()
        values = values[(dag.low[variable] <= values) & (values <= dag.high[variable])]
        for value in values[:_MAX_ALTERNATIVES]:
            evaluator.assign(variable[None], value)
            loss = current - evaluator.evaluate()[0]
            if loss > _MIN_BARRIER if np.isfinite(loss) else may_set_support[variable]:
                changes.append(Change(int(variable), float(value)))
        evaluator.assign(variable[None], x)
    return changes


def is_probable_change(joint: Joint, position: Floats, change: Change) -> bool:
    """Return whether `change` may be probable. This adds variables to the graph of `joint`."""
    dag, variable = joint.dag, np.array([change.variable])
    latent, terms = LatentNodes(dag, joint.latent), LogDensity.from_joint(joint).terms
    neighbors = collect_variables([f for f in joint.latent if not f.distribution.spec.discrete])
    neighbors = neighbors[dag.mark_ancestors(terms.select_dependent(variable).refs)[neighbors]]
    if not len(neighbors := neighbors[:_MAX_NEIGHBORS]):
        return False
    neighbors = np.union1d(neighbors, latent.find_jointly_constrained(neighbors))
    evaluator = Evaluator(dag, terms.build_sum().refs, position)
    evaluator.assign(variable, change.value)
    if not np.isfinite(evaluator.evaluate()[0]):  # its children must move to their new support
        is_child = dag.mark_descendants(variable)
        for factor in latent.select_factors(neighbors):
            if any(is_child[p.refs[p.is_symbolic]].any() for p in factor.get_parents()):
                points = factor.distribution.build_support_point().refs
                points = np.broadcast_to(points, factor.x.shape)[factor.x.is_symbolic]
                values = Evaluator(dag, points, evaluator.context.state).evaluate()
                evaluator.assign(factor.x.refs[factor.x.is_symbolic], values)
        if not np.isfinite(evaluator.evaluate()[0]):
            # A simplex with a new structural zero has no density of the same dimension.
            scalars = [f for f in joint.latent if f.distribution.spec.geometry != "simplex"]
            others = NodeDensities(dag, scalars, joint.observed, joint.censored, position)
            values = Evaluator(
                dag, others.build_log_densities(), evaluator.context.state
            ).evaluate()
            return bool(np.isfinite(values).all())
    transform = Transform(latent, terms, neighbors)
    # The transform keeps only the terms in `neighbors`, but the others also count.
    terms = transform.terms + terms.drop(terms.intersect_mask(dag.mark_descendants(neighbors)))
    current, changed = (
        _estimate_log_mass(transform, terms, x) for x in (position, evaluator.context.state)
    )
    return not current - changed > _MAX_LOG_ODDS


def _estimate_log_mass(transform: Transform, terms: Terms, position: Floats) -> float:
    """Return Laplace's estimate of the log integral near `position`, or NaN if there is none."""
    dag = transform.dag
    context = ChainContext(np.full(len(dag.variables), np.nan), 0)
    context.state[: len(position)] = position
    transform.unconstrain_position(context)
    registers = Registers(transform.build_program(transform.u, terms, gradient=True), context)
    registers.run(registers.prologue)

    def evaluate(u: Floats) -> tuple[float, Floats]:
        registers.inputs[:] = u
        return float(registers.run(registers.differentiate)[0]), registers.gradient.copy()

    mode = maximize_lbfgs(evaluate, context.state[dag.get_state_indices(transform.u)])
    log_density, gradient = evaluate(mode)
    steps = _HESSIAN_STEP * np.maximum(np.abs(mode), 1.0)
    precision = np.array([gradient - evaluate(mode + step)[1] for step in np.diag(steps)])
    precision /= steps[:, None]
    if not (np.isfinite(log_density) and np.isfinite(precision).all()):
        return np.nan
    curvatures, directions = np.linalg.eigh((precision + precision.T) / 2)
    curvatures = np.maximum(np.abs(curvatures), _MIN_CURVATURE)
    # L-BFGS stops short of the mode in flat directions, which a Newton step completes.
    newton_step = directions @ (gradient @ directions / curvatures)
    log_density = np.fmax(log_density, evaluate(mode + newton_step)[0])
    return float(log_density - np.log(curvatures).sum() / 2)
