"""The marginal density of the top-level nodes θ, with an array of effects e integrated out.

    log p(θ, y) = f(θ) + Σᵢ log ∫ exp fᵢ(eᵢ, θ) deᵢ

holds if no term reads two effects. Bridge sampling then has only the few dimensions of θ, and its
error does not grow with the number of effects.
"""

import numpy as np

from jagslite.density.transform import Transform
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES
from jagslite.jit.pointers import Floats, Ints
from jagslite.planner.state import PlannerState
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.quadrature import Integrals
from jagslite.runtime.evidence.target import MAX_COORDINATE

_MAX_TOP_LEVEL_COUNT = 32
_START_COUNT = 64  # draws from which Newton's method starts
_TOLERANCE = 0.002  # of the quadrature error in the log density


def find_independent_effects(state: PlannerState) -> Ints | None:
    """Return the largest array, if it is conditionally independent and few variables remain."""
    dag, variables = state.dag, state.chain_variables
    scalars = dag.exclude_nodes(variables, state.latent.find_jointly_constrained(variables))
    if dag.is_integer[variables].any() or not len(scalars):
        return None
    effects = max(state.latent.split_by_relation(scalars), key=len)
    owners = dag.find_unique_dependencies(effects, state.terms.left, state.terms.right)
    is_small = 0 < len(variables) - len(effects) <= _MAX_TOP_LEVEL_COUNT
    return effects if is_small and MULTIPLE_DEPENDENCIES not in owners else None


class QuadratureTarget:
    """The density of `state` without `effects`. `draws` is (chain, draw, chain variable).

    `coordinates` holds the draws of θ in unconstrained coordinates, and `error` is that of the
    quadrature.
    """

    def __init__(self, state: PlannerState, effects: Ints, draws: Floats) -> None:
        dag, variables = state.dag, state.chain_variables
        transform = Transform(state.latent, state.terms, variables)
        terms = transform.transform_terms(state.terms)
        is_effect = np.isin(transform.source_variables, effects)
        order = np.argsort(variables)
        u = DrawTable(variables[order], draws[:, :, order]).evaluate_rows(transform.inverse)
        u = np.nan_to_num(u, posinf=MAX_COORDINATE, neginf=-MAX_COORDINATE)
        self._variables, effect_coordinates = transform.u[~is_effect], transform.u[is_effect]
        self.coordinates = u[:, ~is_effect].reshape(*draws.shape[:2], -1)

        owners = dag.find_unique_dependencies(effect_coordinates, terms.left, terms.right)
        integrands = terms.take(owners >= 0).build_sum(owners[owners >= 0], len(effects))
        self._remainder: Expr = terms.take(owners < 0).build_sum() + terms.offset
        starts = u[:: max(len(u) // _START_COUNT, 1), None, is_effect]
        self._integrals = Integrals(
            integrands, effect_coordinates[None], starts, np.ones(len(effects))
        )
        table = DrawTable(self._variables, self.coordinates)
        self.cost = self._integrals.select_rule(table, _TOLERANCE)
        self.error = self._integrals.error
        self.is_integer = np.zeros(len(self._variables), bool)
        self.array_sizes = np.ones(len(self._variables), int)

    def compute_log_density(self, u: Floats) -> Floats:
        """Return the log density at each row of `u`, which is -inf where it is undefined."""
        table = DrawTable(self._variables, u[None])
        values = self._integrals.integrate_rows(table).sum(axis=1)
        values += table.evaluate_rows(self._remainder)[:, 0]
        return np.where(np.isfinite(values), values, -np.inf)
