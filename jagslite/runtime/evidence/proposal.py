"""A normalised approximation q of the posterior, fitted to draws, which can be drawn from.

    q(k, x) = ∏ⱼ q(kⱼ | k_parent(j)) · q(w) · |∂w/∂x|

The integers k with few values form a tree. Each other coordinate is standardised given the integer
that predicts it best, as a coefficient is by its indicator, and then all are whitened to w. q(w) is
standard normal, or a mixture of normal distributions if that fits better.
"""

import numpy as np

from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.runtime.evidence.gaussian_mixture import (
    Gaussian,
    GaussianMixture,
    compute_standard_log_density,
    fit_mixture,
)
from jagslite.runtime.evidence.target import BridgeTarget

_MAX_LEVEL_COUNT = 16
_MAX_INDICATOR_COUNT = 2000  # integers times levels, beyond which no integer has a parent
_MIN_PARENT_GAIN = 6.0  # in log likelihood, for each level of the parent
_PSEUDO_COUNT = 3.0
_MAX_GLOBAL_COUNT = 24
_MAX_MIXTURE_SIZE = 32
_COMPONENT_COUNTS = 3, 6, 12
_MAX_MIXTURE_DRAW_COUNT = 8000
_GOOD_FIT_SD = 0.4  # of log p − log q over the draws
_MIN_MIXTURE_GAIN = 0.03  # in the mean of log q over held-out draws


class _Categories:
    """The tree of the integers, and the mean and scale of each other coordinate given its parent.

    A coordinate without a parent has the index of an extra integer that is always 0.
    """

    def __init__(self, integers: Floats, others: Floats) -> None:
        self._lowest = np.floor(integers).min(axis=0)
        levels = self.find_levels(integers)
        draw_count, count = integers.shape
        self._level_count = level_count = int(levels.max()) + 1
        is_level = np.arange(level_count) <= levels.max(axis=0)[:, None]
        counts = np.array([(levels == level).sum(axis=0) for level in range(level_count)]).T
        marginals = (counts + 0.5) * is_level
        marginals /= marginals.sum(axis=1, keepdims=True)
        self._parents = np.full(count, count)
        self._tables = np.repeat(marginals[:count, None], level_count, axis=1)
        self._other_parents = np.full(others.shape[1], count)
        self._means = np.zeros((others.shape[1], level_count))
        self._scales = np.ones_like(self._means)
        if not 0 < count * level_count <= _MAX_INDICATOR_COUNT:
            return
        indicators = np.eye(level_count)[levels].reshape(draw_count, -1)
        thresholds = _MIN_PARENT_GAIN * (is_level.sum(axis=1) - 1)

        pairs = (indicators.T @ indicators).reshape(count + 1, level_count, count + 1, level_count)
        tables = (pairs + _PSEUDO_COUNT * marginals) / (counts + _PSEUDO_COUNT)[:, :, None, None]
        gains = (pairs * np.log(np.where(is_level, tables / marginals, 1.0))).sum(axis=(1, 3))
        gains -= thresholds[:, None] * (is_level.sum(axis=1) - 1)
        gains[:count][np.tri(count, count + 1, dtype=bool)] = -np.inf  # parents come first
        self._parents = gains.argmax(axis=0)[:count]
        self._tables = tables[self._parents, :, np.arange(count)]

        mean, variance = others.mean(axis=0), others.var(axis=0) + 1e-300
        totals = counts.reshape(-1, 1) + _PSEUDO_COUNT
        shifts = indicators.T @ (others - mean) / totals
        squares = (indicators.T @ np.square(others - mean) + _PSEUDO_COUNT * variance) / totals
        shape = count + 1, level_count, others.shape[1]
        shifts, variances = shifts.reshape(shape), (squares - shifts**2).reshape(shape)
        gains = -0.5 * (counts[:, :, None] * np.log(variances / variance)).sum(axis=1)
        self._other_parents = (gains - 2 * thresholds[:, None]).argmax(axis=0)
        columns = np.arange(others.shape[1])
        self._means = mean[:, None] + shifts[self._other_parents, :, columns]
        self._scales = np.sqrt(variances[self._other_parents, :, columns])

    def find_levels(self, integers: Floats) -> Ints:
        levels = (np.floor(integers) - self._lowest).astype(int)
        return np.column_stack([levels, np.zeros(len(levels), int)])

    def compute_log_mass(self, integers: Floats) -> Floats:
        levels = self.find_levels(integers)
        clipped, columns = levels.clip(0, self._level_count - 1), np.arange(integers.shape[1])
        masses = self._tables[columns, clipped[:, self._parents], clipped[:, :-1]]
        return np.where((levels == clipped).all(axis=1), np.log(masses).sum(axis=1), -np.inf)

    def get_moments(self, integers: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the scale of the other coordinates, for each row of `integers`."""
        if not integers.shape[1]:
            return self._means.T, self._scales.T
        levels = self.find_levels(integers)[:, self._other_parents].clip(0, self._level_count - 1)
        columns = np.arange(len(self._means))
        return self._means[columns, levels], self._scales[columns, levels]

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        levels = np.zeros((len(self._parents) + 1, count), int)
        for index, parent in enumerate(self._parents):
            cumulative = self._tables[index].cumsum(axis=1)[levels[parent], :-1]
            levels[index] = (cumulative < rng.random((count, 1))).sum(axis=1)
        return np.asarray(levels[:-1].T + self._lowest + rng.random((count, len(self._parents))))


class Proposal:
    """q for `target`, fitted to the coordinates `draws` (draw, coordinate)."""

    def __init__(self, target: BridgeTarget, draws: Floats, rng: np.random.Generator) -> None:
        self.is_categorical: Mask = target.is_integer & (
            np.ptp(np.floor(draws), axis=0) < _MAX_LEVEL_COUNT
        )
        order = np.argsort(target.array_sizes, kind="stable")
        self._columns = order[~self.is_categorical[order]]
        self._order = np.argsort(np.append(self._columns, np.flatnonzero(self.is_categorical)))
        integers, others = draws[:, self.is_categorical], draws[:, self._columns]
        self._categories = _Categories(integers, others)
        means, scales = self._categories.get_moments(integers)
        sizes = target.array_sizes[self._columns]
        global_count = int((sizes[:_MAX_GLOBAL_COUNT] <= _MAX_GLOBAL_COUNT).sum())
        self._gaussian = Gaussian((others - means) / scales, global_count)
        self.mixture: GaussianMixture | None = None
        if 0 < len(self._columns) <= _MAX_MIXTURE_SIZE:
            draws = draws[:: 1 + (len(draws) - 1) // _MAX_MIXTURE_DRAW_COUNT]
            sample = draws[:: max(len(draws) // 400, 1)]
            errors = target.compute_log_density(sample) - self.compute_log_density(sample)
            if not errors.std() < _GOOD_FIT_SD:
                self.mixture = _select_mixture(self.whiten(draws)[1], rng)

    def whiten(self, u: Floats) -> tuple[Floats, Floats]:
        """Return the integers and w."""
        integers = u[:, self.is_categorical]
        means, scales = self._categories.get_moments(integers)
        return integers, self._gaussian.whiten((u[:, self._columns] - means) / scales)

    def unwhiten(self, integers: Floats, w: Floats) -> Floats:
        means, scales = self._categories.get_moments(integers)
        others = self._gaussian.unwhiten(w) * scales + means
        return np.concatenate([others, integers], axis=1).take(self._order, axis=1)

    def whiten_gradient(self, integers: Floats, gradient: Floats) -> Floats:
        scales = self._categories.get_moments(integers)[1]
        return self._gaussian.whiten_gradient(gradient[:, self._columns] * scales)

    def compute_whitened_log_density(self, integers: Floats, w: Floats) -> Floats:
        """Return log q at `unwhiten(integers, w)`."""
        mixture, scales = self.mixture, self._categories.get_moments(integers)[1]
        total = mixture.compute_log_density(w) if mixture else compute_standard_log_density(w)
        total -= self._gaussian.log_determinant + np.log(scales).sum(axis=1)
        return total + self._categories.compute_log_mass(integers)

    def compute_log_density(self, u: Floats) -> Floats:
        return self.compute_whitened_log_density(*self.whiten(u))

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return the integers and w of `count` independent draws."""
        shape = count, len(self._columns)
        w = self.mixture.sample(count, rng) if self.mixture else rng.standard_normal(shape)
        return self._categories.sample(count, rng), w


def _select_mixture(w: Floats, rng: np.random.Generator) -> GaussianMixture | None:
    """Return the mixture that best predicts held-out draws, or None if one component does."""
    is_held_out = np.arange(len(w)) // 25 % 4 == 0  # in runs, because of autocorrelation
    best, best_score = None, compute_standard_log_density(w[is_held_out]).mean()
    for component_count in _COMPONENT_COUNTS:
        if len(w) < 10 * component_count * (w.shape[1] + 2):
            break
        mixture = fit_mixture(w[~is_held_out], component_count, rng)
        score = mixture.compute_log_density(w[is_held_out]).mean()
        if not score > best_score + _MIN_MIXTURE_GAIN:
            break
        best, best_score = mixture, score
    return best
