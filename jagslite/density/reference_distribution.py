"""The reference distribution of tempering: the prior, made proper and representable.

Each latent node keeps its prior p, given its parents, or gets a replacement q:
  - a Cauchy distribution for each element, if p cannot be drawn from, as with a flat prior;
  - a larger shape, if draws from a gamma, beta or Dirichlet prior would round to a bound.
The path from the reference (β = 0) to the posterior (β = 1) is

    log π_β = log_prior + β · log_likelihood + constraints + (1 − β) · Σ (log q − log p).

It is a geometric mean of two proper densities, so it is proper by Hölder's inequality.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jagslite.density.log_density import LogDensity, build_log_densities
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint, has_data
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import encode_constants
from jagslite.library import Distribution, find_distribution

_CAUCHY_SCALE = 10.0
# The minimum of each shape parameter, in order. A draw then rounds to a bound with a probability
# below 1e-8.
_MIN_SHAPES = {"dgamma": (0.1,), "dbeta": (0.5, 0.5), "ddirch": (0.1,)}


@dataclass(frozen=True)
class ReferenceDistribution:
    """`factors` are the latent nodes with their reference distributions."""

    factors: list[Factor]
    log_ratio: Terms  # Σ (log q − log p)

    @staticmethod
    def from_joint(joint: Joint) -> "ReferenceDistribution":
        retained, originals, replacements = [], [], []
        for factor in joint.latent:
            if replacement := list(_replace_prior(factor)):
                originals.append(factor)
                replacements += replacement
            else:
                retained.append(factor)
        log_q, log_p = (
            LogDensity(joint.dag, build_log_densities(factors), (), (), ()).log_prior
            for factors in (replacements, originals)
        )
        log_ratio = log_q + replace(log_p, weight=-log_p.weight, offset=-log_p.offset)
        return ReferenceDistribution(retained + replacements, log_ratio.flatten())

    def build_draws(self) -> tuple[Expr, Expr] | None:
        """Return the latent variables and an ancestral draw of them, or None if there is none."""
        if not all(map(_can_draw, self.factors)):
            return None
        dag, nodes, draws = self.log_ratio.dag, [NO_NODES], [NO_NODES]
        for factor in self.factors:
            is_unknown = factor.x.is_symbolic
            values = factor.distribution.draw(len(factor)).refs.reshape(is_unknown.shape)
            nodes.append(factor.x.refs[is_unknown])
            draws.append(values[is_unknown])
        variables = np.concatenate(nodes)
        values = dag.substitute(variables, variables, np.concatenate(draws))
        return Expr(dag, variables), Expr(dag, values)


def _can_draw(factor: Factor) -> bool:
    """A draw of a partly observed node would ignore its observed elements."""
    return factor.distribution.spec.can_draw and not has_data(factor).any()


def _replace_prior(factor: Factor) -> Iterator[Factor]:
    """Yield the nodes of `factor` with their replacement distribution, if they need one."""
    distribution, dag = factor.distribution, factor.x.dag
    spec = distribution.spec
    if not _can_draw(factor) and spec.geometry == "free" and not spec.discrete:
        is_unknown = factor.x.is_symbolic
        x, elements = factor.x[is_unknown], factor.elements[is_unknown]
        parameters = [x.wrap_operand(np.array([value])) for value in (0.0, _CAUCHY_SCALE**-2, 1.0)]
        low, high = map(x.wrap_operand, dag.get_bounds(x.refs))
        student = find_distribution("dt")
        assert student
        cauchy = Distribution(student, parameters, low, high)
        yield replace(factor, elements=elements, x=x, distribution=cauchy, censoring_bounds=None)
    elif spec.name in _MIN_SHAPES:
        parameters, is_changed = list(distribution.parameters), False
        for index, min_shape in enumerate(_MIN_SHAPES[spec.name]):
            shape = parameters[index]
            is_small = (shape.values > 0) & (shape.values < min_shape)
            parameters[index] = Expr(
                dag, np.where(is_small, encode_constants(min_shape), shape.refs)
            )
            is_changed |= bool(is_small.any())
        if is_changed:
            limits = distribution.lower, distribution.upper
            yield replace(factor, distribution=Distribution(spec, parameters, *limits))
