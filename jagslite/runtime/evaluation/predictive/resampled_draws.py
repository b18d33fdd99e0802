"""Nearly independent posterior draws of a model with few parameters, by importance resampling.

Chains enter a plateau of low likelihood rarely, so their draws give its mass with a large error.
Here a mixture q is fitted to the draws, and then to resampled draws from itself (Cappé, Douc,
Guillin, Marin and Robert 2008). Some points are drawn from a wider q, which bounds the weights p/q
in the tails (Hesterberg 1995). Systematic resampling in the order of p then gives each range of the
density its estimated mass, with almost no further error.
"""

import math

import numpy as np
from scipy.special import softmax

from jagslite.errors import ModelError
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.evaluation.draw_evaluation import evaluate_draws
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evidence.folding import GroupTooLargeError
from jagslite.runtime.evidence.marginalization import marginalize_joint
from jagslite.runtime.evidence.priors import validate_joint_distribution
from jagslite.runtime.evidence.proposal import Proposal
from jagslite.runtime.evidence.target import Target

_MAX_DIMENSION, _MAX_OPERAND_COUNT = 8, 5000
_ADAPTATION_ROUND_COUNT, _ROUND_SIZE, _TRAINING_DRAW_COUNT = 3, 20_000, 4000
_POINT_COUNT, _DRAW_COUNT = 160_000, 16_000  # of the last round, before and after resampling
_SCALES, _SCALE_PROBABILITIES = np.array([1.0, 2.0, 6.0]), np.array([0.75, 0.15, 0.1])


def resample_posterior(
    joint: Joint, draws: DrawTable, rng: np.random.Generator
) -> DrawTable | None:
    """Return new draws as one chain, or None if the weights are too uneven or the model too large.

    `joint` must have a graph of its own, whose variables are numbered as in `draws`.
    """
    try:
        validate_joint_distribution(joint)
        state = marginalize_joint(joint)
        dag, variables = state.dag, state.chain_variables
        if not (
            0 < len(variables) <= _MAX_DIMENSION
            and state.terms.count_operands() <= _MAX_OPERAND_COUNT
            and np.isin(variables, draws.variables).all()
            and not dag.is_integer[variables].any()
            and not any(f.distribution.spec.is_atomic for f in joint.latent)
        ):
            return None
        values = draws.get_rows(variables).reshape(*draws.values.shape[:2], -1)
        target = Target(state, values, rng)
    except (ModelError, GroupTooLargeError):
        return None
    points = target.unconstrain(values.reshape(-1, len(variables)))
    sizes = [(_ROUND_SIZE, _TRAINING_DRAW_COUNT)] * _ADAPTATION_ROUND_COUNT
    for point_count, draw_count in [*sizes, (_POINT_COUNT, _DRAW_COUNT)]:
        points, log_proposal = _draw_points(Proposal(target, points, rng), point_count, rng)
        log_density = target.compute_log_density(points)
        order = np.argsort(log_density)
        weights = softmax((log_density - log_proposal)[order])
        effective_size = 1 / (weights @ weights)
        if not effective_size > 0.01 * draw_count:
            return None
        points = points[order[_resample_systematically(weights, draw_count, rng)]]
    if effective_size < _DRAW_COUNT:
        return None
    nodes, definitions = map(
        np.concatenate, zip((NO_NODES, NO_NODES), *state.conditional_draws, strict=True)
    )
    x = Expr(dag, dag.substitute(draws.variables, nodes, definitions))
    keys = [int(rng.integers(2**63))]
    return draws._replace(values=evaluate_draws(x, variables, target.constrain(points)[None], keys))


def _draw_points(proposal: Proposal, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return draws of `proposal` whose deviations are scaled at random, and their log density."""
    integers, w = proposal.sample(count, rng)
    w = w * rng.choice(_SCALES, (count, 1), p=_SCALE_PROBABILITIES)
    log_densities = [
        proposal.compute_whitened_log_density(integers, w / scale)
        + math.log(probability / scale ** w.shape[1])
        for scale, probability in zip(_SCALES, _SCALE_PROBABILITIES, strict=True)
    ]
    return proposal.unwhiten(integers, w), np.logaddexp.reduce(log_densities)


def _resample_systematically(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return `count` indices in random order, each about `count` times its weight."""
    cumulative = weights.cumsum()
    levels = (np.arange(count) + rng.random()) * (cumulative[-1] / count)
    return rng.permutation(cumulative.searchsorted(levels))
