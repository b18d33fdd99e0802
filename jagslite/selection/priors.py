"""Conversion of a recognised regression to the solver's `Problem` and `Point`s."""

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.density.transform import Transform
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import ZERO
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.planner.analysis.spike_slab import Regression, build_log_odds, get_parameter
from jagslite.planner.analysis.spike_slab_effects import (
    build_rejection_error,
    is_indicator,
    select_factors,
)
from jagslite.planner.rules.bounds import narrow_bounds
from jagslite.planner.state import PlannerState
from jagslite.selection.problem import Point, Problem

_MAX_HYPERPARAMETERS = 4
_MAX_ENTRIES = 500_000_000  # of X, once each trial has a row
_MIN_PRECISION, _MAX_PRECISION = 1e-100, 1e100  # more extreme values give the same result


class Priors:
    """The `problem` of a model, and the prior of its other unknown nodes, the hyperparameters.

    Methods take the hyperparameters as an unconstrained position `u`.
    """

    def __init__(self, joint: Joint, regression: Regression) -> None:
        self.joint, self.regression = joint, regression
        self.planner_state = PlannerState.from_joint(regression.others)
        self.hyperparameters: Ints = self.planner_state.unassigned_variables
        self._validate_supported_model()
        self.indicators = np.union1d(regression.indicators, self._find_unused_indicators())
        self.indicator_indices = np.searchsorted(self.indicators, regression.indicators)
        self.problem = self._build_problem()

        r, dag, p = regression, joint.dag, len(regression.slabs)
        slab = np.full(len(self.indicators), r.precision.refs[0])
        slab[self.indicator_indices] = r.precision.refs[:p]
        probability = get_parameter(joint.latent + joint.forward, self.indicators, 0)
        parts = [
            _collapse_if_uniform(build_log_odds(probability)),
            _collapse_if_uniform(Expr(dag, slab)),
        ]
        parts += [
            r.offset.wrap_operand(np.ones(1)) if r.logistic else r.dispersion[:1],
            r.precision[p:],
        ]
        self._split_indices = np.cumsum([part.shape[0] for part in parts])[:-1]
        prior, self._log_constant = self._build_prior_program()
        programs = prior, Program(concatenate(parts), self.hyperparameters)
        context = ChainContext(np.zeros(len(dag.variables)), 0)
        self._prior_registers, self._point_registers = (
            Registers(program, context) for program in programs
        )
        for registers in (self._prior_registers, self._point_registers):
            registers.run(registers.prologue)

    def format_labels(self, variables: Ints) -> list[object]:
        """Return the node name of each of `variables`."""
        names: dict[int, object] = {}
        for factor in select_factors(self.joint.latent + self.joint.forward, variables):
            names.update(
                zip(
                    factor.x.refs.tolist(),
                    _format_elements(factor),
                    strict=True,
                )
            )
        return [names[variable] for variable in variables.tolist()]

    def evaluate_prior(self, u: Floats) -> tuple[float, Floats]:
        """Return the log prior density of `u`, and the hyperparameters' constrained values."""
        self._prior_registers.inputs[:] = u
        outputs = self._prior_registers.run(self._prior_registers.body)
        return float(outputs[0]) + self._log_constant, outputs[1 : 1 + len(u)].copy()

    def build_point(self, u: Floats) -> Point | None:
        """Return the grid point at `u`, weighted by its prior density, or None if invalid."""
        log_prior, self._point_registers.inputs[:] = self.evaluate_prior(u)
        outputs = self._point_registers.run(self._point_registers.body).copy()
        logodds, *precisions = np.split(outputs, self._split_indices)
        if not np.isfinite(log_prior) or np.isnan(logodds).any():
            return None
        if not (outputs[self._split_indices[0] :] >= 0).all():
            return None
        slab, residual, covariates = (
            np.clip(precision, _MIN_PRECISION, _MAX_PRECISION) for precision in precisions
        )
        return Point(
            _unwrap_scalar(logodds),
            _unwrap_scalar(1 / slab),
            1 / residual[0],
            log_prior,
            covariates,
        )

    def _build_prior_program(self) -> tuple[Program, float]:
        planner_state = self.planner_state
        if not len(self.hyperparameters):
            return Program(self.regression.offset.wrap_operand(np.zeros(1))), 0.0
        planner_state = narrow_bounds(planner_state)
        transform = Transform(planner_state.latent, planner_state.terms, self.hyperparameters)
        constant = planner_state.terms.offset + transform.terms.offset
        return transform.build_program(transform.u, transform.terms), float(constant)

    def _find_unused_indicators(self) -> Ints:
        """Return the indicators of all-zero columns, which keep their indices in the result."""
        joint = self.joint
        arrays = [
            factor.array for factor in select_factors(joint.latent, self.regression.indicators)
        ]
        forward = np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in joint.forward)])
        depends_on_draws = joint.dag.mark_descendants(
            np.concatenate([forward, self.regression.indicators])
        )
        unused = [
            factor.x.refs
            for factor in joint.forward
            if factor.array in arrays
            and is_indicator(factor)
            and not gather_mask(depends_on_draws, factor.distribution.arguments[0].refs).any()
        ]
        return np.concatenate([NO_NODES, *unused])

    def _build_problem(self) -> Problem:
        r, p = self.regression, len(self.regression.slabs)
        X, Z, y, offset = r.slab_columns, r.covariate_columns, r.y, r.offset.values
        if len(self.indicators) > p:
            X = np.zeros((len(self.indicators), len(y)))
            X[self.indicator_indices] = r.slab_columns
        if r.logistic and (r.dispersion.values != 1).any():
            trials = r.dispersion.values.astype(int)
            if trials.sum() * len(X) > _MAX_ENTRIES:
                raise build_rejection_error(
                    r.likelihood[0], "and the other responses have too many trials in total"
                )
            rows = np.repeat(np.arange(len(y)), trials)
            y = (np.arange(len(rows)) - (np.cumsum(trials) - trials)[rows] < y[rows]).astype(float)
            X, Z, offset = X[:, rows], Z[:, rows], offset[rows]
        return Problem(
            X.T,
            y,
            Z.T,
            "binomial" if r.logistic else "gaussian",
            u_mean=r.mean.values[p:],
            u_precision=(r.precision.refs[p:] != ZERO).astype(float),
            offset=offset,
            names=self.format_labels(self.indicators),
            covariate_names=self.format_labels(r.covariates),
        )

    def _validate_supported_model(self) -> None:
        """Raise `NotSpikeSlabError` for a regression that only the exact sampler supports."""
        r, dag, p = self.regression, self.joint.dag, len(self.regression.slabs)

        def reject_variables(variables: Ints, cause: str) -> None:
            for variable in variables[:1]:
                raise build_rejection_error(self._find_factor(variable), cause)

        unknown = self.hyperparameters
        reject_variables(
            unknown[dag.mark_ancestors(r.offset.refs)[unknown]],
            "enters the predictor, so it must be a `dnorm` or `dflat` coefficient of data, "
            "untruncated and used nowhere else",
        )
        reject_variables(r.slabs[r.mean.refs[:p] != ZERO], "is a slab, and must have mean 0")
        reject_variables(r.covariates[r.mean.is_symbolic[p:]], "must have a fixed prior mean")
        if not r.logistic and (r.dispersion.refs != r.dispersion.refs[0]).any():
            raise build_rejection_error(
                r.likelihood[0], "must have the same precision as every other response"
            )
        reject_variables(
            np.setdiff1d(unknown, self.planner_state.select_scalars(is_integer=False)),
            "must be a continuous scalar, to be integrated over a grid",
        )
        if len(unknown) > _MAX_HYPERPARAMETERS:
            reject_variables(
                max(self.planner_state.latent.split_by_relation(unknown), key=len),
                f"is one of {len(unknown)} hyperparameters, and a grid can cover only "
                f"{_MAX_HYPERPARAMETERS}",
            )

    def _find_factor(self, variable: int) -> Factor:
        factor = next(f for f in self.joint.latent if variable in f.x.refs)
        return factor.take(np.nonzero(factor.x.refs == variable)[0][:1])


def _format_elements(factor: Factor) -> list[str]:
    """Return the label of each node of `factor`. Those of a vector need no index arithmetic."""
    array = factor.array
    if array.refs.ndim == 1 and array.refs.size > 1:
        return [f"{array.name}[{element + 1}]" for element in factor.elements.tolist()]
    return list(map(array.format_label, factor.elements))


def _collapse_if_uniform(x: Expr) -> Expr:
    """Return the first element of `x` if all are identical, or else `x`."""
    return x[:1] if (x.refs == x.refs[0]).all() else x


def _unwrap_scalar(values: Floats) -> float | Floats:
    return float(values[0]) if len(values) == 1 else values
