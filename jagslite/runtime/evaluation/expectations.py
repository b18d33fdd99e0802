"""The expected value of each observation, with the redrawn latent nodes z integrated out.

E(y | θ) = E(m(z, θ) | θ), where m is the mean of the distribution of y. If m is affine in z, and
the mean of each z is affine in the others, this is m(E(z | θ), θ) exactly. Otherwise it is an
average over new draws of z. These are independent of the replicates, so their Monte Carlo error
does not bias a comparison of the data with the replicates.
"""

from collections.abc import Callable, Mapping

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import exp
from jagslite.ir.refs import ABSENT, NOT_A_NUMBER, ZERO
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.runtime.evaluation.draw_evaluation import Posterior, evaluate_draws, find_inputs

_MIN_INNER_DRAWS, _MAX_INNER_DRAWS = 16, 100
_TARGET_EVALUATION_COUNT = 10_000_000
_MAX_BLOCK_VALUES = 10_000_000


def _get_location(location: Expr, *others: Expr) -> Expr:
    return location


# The Student t distribution gives its centre of symmetry, even if it has no mean.
MEANS_BY_DISTRIBUTION: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(
        ["dnorm", "dt", "dlogis", "ddexp", "dmnorm", "dmnorm.vcov", "dmt"], _get_location
    ),
    **dict.fromkeys(["dbern", "dpois", "dgampois"], _get_location),
    "dbin": lambda p, n: p * n,
    "dnegbin": lambda p, r: r * ((1.0 - p) / p),
    "dbetabin": lambda a, b, n: n * (a / (a + b)),
    "dmulti": lambda p, n: p / p.sum().reshape(-1, 1) * n.reshape(-1, 1),
    "dbeta": lambda a, b: a / (a + b),
    "dgamma": lambda shape, rate: shape / rate,
    "dexp": lambda rate: 1.0 / rate,
    "dlnorm": lambda mu, tau: exp(mu + 0.5 / tau),
    "dunif": lambda a, b: 0.5 * (a + b),
}


class Expectations:
    """The expected values of the elements `masks` of `graph`, as functions of `variables`.

    The variables of `graph` whose entry in `sources` is `ABSENT` are integrated out.
    """

    def __init__(self, graph: Graph, masks: Mapping[str, Mask], sources: Ints) -> None:
        dag = graph.dag
        arrays = {name: np.full(mask.shape, NOT_A_NUMBER) for name, mask in masks.items()}
        nodes, means, draws = [NO_NODES], [NO_NODES], [NO_NODES]
        is_redrawn = np.append(sources == ABSENT, False)
        for factor in graph.factors:
            is_drawn = gather_mask(is_redrawn, factor.x.refs)
            if not factor.distribution.spec.draw or not (
                is_drawn.any() or factor.array.name in masks
            ):
                continue
            draw = factor.distribution.draw(len(factor)).refs.reshape(is_drawn.shape)
            mean = _build_mean(factor)
            mean = draw if mean is None else mean
            if factor.array.name in masks:
                arrays[factor.array.name].reshape(-1)[factor.elements] = mean
            nodes.append(factor.x.refs[is_drawn])
            means.append(mean[is_drawn])
            draws.append(draw[is_drawn])
        refs = np.concatenate([arrays[name][mask] for name, mask in masks.items()])
        redrawn, redrawn_means, redrawn_draws = map(np.concatenate, (nodes, means, draws))
        self.is_exact = _is_affine(dag, refs, redrawn, redrawn_means)
        definitions = redrawn_means if self.is_exact else redrawn_draws
        self._x = Expr(dag, dag.substitute(refs, redrawn, definitions) if len(redrawn) else refs)
        self.variables = find_inputs(self._x)

    def evaluate(self, draws: Floats, posterior: Posterior) -> Floats:
        """Return (chain, draw, element), given `draws` of `variables`."""
        if self.is_exact:
            return evaluate_draws(self._x, self.variables, draws, posterior.keys)
        results = np.empty((*draws.shape[:2], self._x.refs.size))
        inner_count = _TARGET_EVALUATION_COUNT // results.size
        inner_count = min(max(inner_count, _MIN_INNER_DRAWS), _MAX_INNER_DRAWS)
        row_size = len(draws) * inner_count * max(results.shape[2], draws.shape[2])
        step = max(_MAX_BLOCK_VALUES // row_size, 1)
        for start in range(0, draws.shape[1], step):
            block = np.repeat(draws[:, start : start + step], inner_count, axis=1)
            keys = [key ^ start for key in posterior.keys]
            values = evaluate_draws(self._x, self.variables, block, keys)
            by_draw = values.reshape(len(keys), -1, inner_count, values.shape[2])
            results[:, start : start + step] = by_draw.mean(axis=2)
        return results


def _build_mean(factor: Factor) -> Ints | None:
    """Return the mean of each element of `factor`, or None if it has no formula."""
    distribution = factor.distribution
    formula = MEANS_BY_DISTRIBUTION.get(distribution.spec.name)
    if formula is None or distribution.lower is not None or distribution.upper is not None:
        return None
    refs = formula(*distribution.arguments).refs
    return np.broadcast_to(refs.reshape(len(refs), *factor.x.shape[1:]), factor.x.shape)


def get_product_operands(dag: ExpressionGraph, sums: Ints) -> Ints:
    """Return the two factors of each term of the SUM nodes `sums`, as (term, 2)."""
    is_selected = np.repeat(dag.build_mask(sums)[:-1], np.diff(dag.start[: len(dag) + 1]))
    return np.asarray(dag.operands[: len(is_selected)][is_selected].reshape(-1, 2))


def _is_affine(dag: ExpressionGraph, refs: Ints, variables: Ints, means: Ints) -> bool:
    """Return whether `refs`, and the `means` of the `variables` they read, are affine in those.

    A random draw, which stands for a mean without a formula, is not affine.
    """
    links = np.full(len(dag), ZERO)
    links[variables] = means
    is_required = dag.mark_linked_ancestors(refs, links)
    if is_required[dag.find_nodes_with_flags(op.RANDOM)].any():
        return False
    is_dependent = dag.mark_descendants(variables)
    nodes = dag.exclude_nodes(np.flatnonzero(is_required & is_dependent), variables)
    if (dag.code[nodes] != op.SUM).any():
        return False
    return not gather_mask(is_dependent, get_product_operands(dag, nodes)).all(axis=1).any()
