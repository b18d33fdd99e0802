"""Coordinates that follow a curved ridge, and so remove its curvature and its changes of width.

With the usual unconstrained coordinates v and the quantities of `numerics.ridge`, the new
coordinates are t and z, where
    v = m(t) + B·L(t)·z,    with the Jacobian |det(m′, B)|·∏ⱼ Lⱼⱼ(t).
The determinant is constant, as w·m(t) = t and w·B = 0. m and L interpolate the centres and the
factors linearly, with rounded corners. Any values give a bijection, so they affect only the speed.
"""

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate, reciprocal
from jagslite.ir.functions import log_primitive, softplus
from jagslite.jit.pointers import Floats
from jagslite.numerics.ridge import Ridge

_CORNER_WIDTH = 0.2  # as a fraction of the shortest interval between knots


class RidgeTransform(Transform):
    """The composition of `base`, which has no non-centred effects, with the map from (t, z)."""

    def __init__(self, base: Transform, terms: Terms, ridge: Ridge) -> None:
        vars(self).update(vars(base))
        size = len(base.u)
        self.u = self.source_variables = self.dag.add_variables(size)
        u, diagonal = Expr(self.dag, self.u), np.arange(size - 1)
        center, factor = _interpolate_sections(u[:1], ridge)
        v = center + factor.dot(u[1:])[None, :].dot(ridge.basis)
        tangent = ridge.weights / (ridge.weights @ ridge.weights)
        log_determinant = np.linalg.slogdet(np.column_stack([tangent, ridge.basis]))[1]
        log_jacobian = log_primitive(factor[diagonal, diagonal]).sum() + float(log_determinant)
        self._jacobian = [*base._jacobian, log_jacobian]
        nodes, definitions = base._substitution
        self._substitution = np.append(nodes, base.u), np.append(definitions, v.refs)
        self.terms, self._constrained_values = self._substitute(
            terms.select_dependent(base.variables)
        )

        coordinates = [base.inverse.dot(ridge.weights).reshape(1)]
        center, factor = _interpolate_sections(coordinates[0], ridge)
        residuals = (base.inverse - center)[None, :].dot(np.linalg.pinv(ridge.basis).astype(float))
        for j in range(size - 1):  # forward substitution
            coordinates.append(residuals[j : j + 1] * reciprocal(factor[j, j]))
            residuals = residuals - factor[:, j] * coordinates[-1]
        self.inverse = concatenate(coordinates)
        self._inverse_program = Program(self.inverse, stores=self.u)


def _interpolate_sections(t: Expr, ridge: Ridge) -> tuple[Expr, Expr]:
    """Return m(t) and L(t). Beyond the knots, m continues linearly and L is constant.

    Equal corner widths make each a convolution with a logistic density, so Lⱼⱼ stays positive.
    """
    knots = ridge.knots
    width = _CORNER_WIDTH * float(np.diff(knots).min())
    hinges = softplus((t - knots) * (1 / width))

    def interpolate(values: Floats, is_extrapolated: bool) -> Expr:
        slopes = np.diff(values) / np.diff(knots)
        first, last = slopes[..., :1] * is_extrapolated, slopes[..., -1:] * is_extrapolated
        line = (t - float(knots[0])) * first[..., 0] + values[..., 0]
        return line + hinges.dot(width * np.diff(slopes, prepend=first, append=last))

    return interpolate(ridge.centers.T, True), interpolate(ridge.factors.transpose(1, 2, 0), False)
