"""Whether a log density decays along a ray, judged at distances that double up to 1e152.

No threshold on a distance is used, so the units of a node do not matter. Only the last two
distances at which floating point can still evaluate the density are compared.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jagslite.density.checks.node_densities import Evaluator
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import exp
from jagslite.ir.operation import OPERATIONS
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library.limits import NumericalLimit, find_limited_nodes

DISTANCES = 2.0 ** np.array([*range(48), 56, 64, 80, 100, 128, 180, 256, 360, 505])
MAX_EXPONENT = 300.0  # beyond this, the square of an exponential can overflow
_TOLERANCE = 1e-3  # a smaller change of a log density is rounding error
_BISECTION_COUNT = 50
MAX_DROP = 1e5  # below the running maximum; the ray has then decayed for all purposes
_MIN_LOG_DENSITY = -1e9  # below this, rounding hides a decay
_MAX_LIMIT_RATIO = 0.01  # nearer to a numerical limit, rounding error exceeds the tolerance


def find_exponentials(dag: ExpressionGraph, refs: Ints) -> Ints:
    """Return the `exp` and `pow` nodes that `refs` depend on."""
    nodes = find_nonzero(dag.mark_ancestors(refs))
    codes = dag.code[nodes]
    is_exponential = codes == exp.code
    for code in find_nonzero(np.bincount(codes)).tolist():
        if code in OPERATIONS and OPERATIONS[code].name == "power":
            is_exponential |= codes == code
    return np.asarray(nodes[is_exponential])


def move_along_ray(origin: Floats | float, direction: Floats | float, distance: Floats) -> Floats:
    return origin + direction * distance


class RayScanner:
    """Follows the sum of the terms `log_densities` along rays, with other variables fixed."""

    def __init__(
        self,
        dag: ExpressionGraph,
        log_densities: Ints,
        position: Floats,
        extra_limits: Sequence[NumericalLimit] = (),
    ) -> None:
        self.dag, self.log_densities = dag, log_densities
        self.limits = [*find_limited_nodes(dag, log_densities), *extra_limits]
        sizes = [len(limit.refs) for limit in self.limits]
        self._limit_index = np.repeat(np.arange(len(sizes)), sizes)
        self._thresholds = np.repeat([limit.limit for limit in self.limits], sizes)
        limited = np.concatenate([NO_NODES, *(limit.refs for limit in self.limits)])
        self._groups = log_densities, find_exponentials(dag, log_densities), limited
        self._ends = len(log_densities), len(log_densities) + len(self._groups[1])
        self._evaluator = Evaluator(dag, np.concatenate(self._groups), position)
        self.position = self._evaluator.context.state.copy()

    def _evaluate(self, variables: Ints, values: Floats | float) -> tuple[Floats, Floats, Floats]:
        """Return the terms, |log| of the exponentials, and the limited nodes over their limits."""
        self._evaluator.context.state[:] = self.position
        self._evaluator.assign(variables, values)
        outputs, (first, second) = self._evaluator.evaluate(), self._ends
        exponents = np.abs(np.log(np.abs(outputs[first:second])))
        return outputs[:first], exponents, np.abs(outputs[second:]) / self._thresholds

    def compute_limit_ratios(self, variables: Ints, values: Floats | float) -> Floats:
        """Return for each of `limits` its largest node divided by its limit."""
        ratios = np.zeros(len(self.limits))
        np.fmax.at(ratios, self._limit_index, self._evaluate(variables, values)[2])
        return ratios

    def bind(self, variables: Ints, is_joint: bool = False) -> Callable[[Floats], Floats]:
        """Return a function from values of `variables` to an array with a column for each ray.

        Its rows are the log density, the largest |log| of an exponential, and the largest ratio of
        a limited node to its limit. Each variable is a ray, so no term may read two of them.
        With `is_joint`, they form one ray.
        """
        count = 1 if is_joint else len(variables)
        refs = np.concatenate(self._groups)
        ray = (
            gather_mask(self.dag.mark_descendants(variables), refs) - 1
            if is_joint
            else np.maximum(self.dag.find_unique_dependencies(variables, refs), -1)
        )
        term_bins, exponent_bins, limit_bins = np.split(ray + 1, self._ends)

        def evaluate_rays(values: Floats) -> Floats:
            terms, exponents, ratios = self._evaluate(variables, values)
            result = np.zeros((3, count + 1))
            result[0] = np.bincount(term_bins, terms, count + 1)
            np.fmax.at(result[1], exponent_bins, exponents)
            np.fmax.at(result[2], limit_bins, ratios)
            return result[:, 1:]

        return evaluate_rays

    def find_nondecaying(
        self,
        variables: Ints,
        points: Callable[[Floats], Floats],
        volume_exponent: float = 0.0,
        *,
        is_joint: bool = False,
        distances: Floats = DISTANCES,
        max_drop: float = MAX_DROP,
    ) -> Mask:
        """Return for each ray whether density · distance^`volume_exponent` fails to decay.

        `points` gives the values of `variables` at a distance. A ray that ends at a constraint, or
        whose tail cannot be evaluated, counts as decaying.
        """
        evaluate_rays = self.bind(variables, is_joint)
        count = 1 if is_joint else len(variables)
        peak, last, change, last_exponent = np.full((4, count), np.nan)
        is_open, is_valid = np.ones(count, bool), np.ones(count, bool)
        inside, outside = np.ones(count), np.ones(count)
        for distance in distances[:, None]:
            log_density, exponent, limit_ratio = evaluate_rays(points(distance))
            log_mass = log_density + volume_exponent * np.log(distance)
            has_failed = is_open & ~np.isfinite(log_mass) & np.isfinite(last)
            outside[has_failed] = distance
            overflows = (exponent > MAX_EXPONENT) & (last_exponent > MAX_EXPONENT / 3)
            is_imprecise = is_open & ~has_failed & (limit_ratio > _MAX_LIMIT_RATIO)
            has_plateau = np.abs(change - volume_exponent * np.log(2.0)) < 10 * _TOLERANCE
            is_valid &= ~(has_failed & ~overflows) & ~(is_imprecise & ~has_plateau)
            is_open &= ~has_failed & ~is_imprecise
            is_valid &= ~(is_open & np.isfinite(log_mass) & (log_mass < peak - max_drop))
            # Once an exponential has underflowed, a decay that it caused looks like a plateau.
            is_valid &= ~(is_open & (exponent > 2 * MAX_EXPONENT) & (change < -_TOLERANCE))
            is_open &= is_valid
            if not is_open.any():
                break
            update = is_open & np.isfinite(log_mass)
            change[update], last[update] = (log_mass - last)[update], log_mass[update]
            last_exponent[update], peak = exponent[update], np.fmax(peak, last)
            inside[update] = distance
        is_valid &= (change > -_TOLERANCE) & (last > _MIN_LOG_DENSITY)
        # One doubling can jump from a plateau past a decay to an overflow, so bisect that step.
        for _ in range(_BISECTION_COUNT if (is_valid & (outside > inside)).any() else 0):
            middle = np.where(outside > inside, (inside + outside) / 2, inside)
            log_mass = evaluate_rays(points(middle))[0] + volume_exponent * np.log(middle)
            is_finite = np.isfinite(log_mass)
            is_valid &= ~(is_finite & (log_mass < last - 1.0))
            inside, outside = (
                np.where(is_finite, middle, inside),
                np.where(is_finite, outside, middle),
            )
        return is_valid
