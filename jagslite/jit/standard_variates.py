"""Standard normal and gamma draws for jitted code.

They replace the methods of a `Generator`, which take about twice as long in Numba: its normal draw
branches on a random sign, so the processor mispredicts every second one.
"""

import math

import numpy as np
from numpy.random import Generator

from jagslite.jit.compilation import jit_helper

_LAYER_COUNT, _TAIL_START = 256, 3.6541528853610088  # for which the top layer ends at height 1


def _compute_layer_widths() -> np.ndarray:
    """Return x₀ > x₁ > … > 0, such that the rectangles [0, xᵢ] × [f(xᵢ), f(xᵢ₊₁)] have equal areas.

    Here f(x) = exp(−x²/2). Layer 0 starts at height 0, and its part beyond x₁ stands for the tail.
    """
    height = math.exp(-0.5 * _TAIL_START**2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    widths = [area / height, _TAIL_START]
    while len(widths) < _LAYER_COUNT:
        height += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0.0])


_WIDTHS = _compute_layer_widths()
_HEIGHTS = np.exp(-0.5 * _WIDTHS**2)


@jit_helper(forceinline=True)
def draw_standard_normal(rng: Generator) -> float:
    """Return a draw from N(0, 1) by the ziggurat method (Marsaglia and Tsang 2000)."""
    while True:
        # The leading bits of one uniform draw select the layer, and the other 45 give x.
        scaled = _LAYER_COUNT * rng.random()
        layer = int(scaled) & (_LAYER_COUNT - 1)
        x: float = (2.0 * (scaled - layer) - 1.0) * _WIDTHS[layer]
        if abs(x) < _WIDTHS[layer + 1]:
            return x
        x = _test_layer_edge(rng, layer, x)
        if x == x:
            return x


@jit_helper(forceinline=False)
def _test_layer_edge(rng: Generator, layer: int, x: float) -> float:
    """Return `x` if a point above it is under f, or NaN. Layer 0 returns a draw from the tail."""
    if layer:
        height = _HEIGHTS[layer] + rng.random() * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        return x if height < math.exp(-0.5 * x * x) else math.nan
    while True:
        excess = -math.log(1.0 - rng.random()) / _TAIL_START
        if rng.random() < math.exp(-0.5 * excess * excess):
            return math.copysign(_TAIL_START + excess, x)


@jit_helper(forceinline=False)
def draw_standard_gamma(rng: Generator, shape: float) -> float:
    """Return a draw from Gamma(`shape`, 1), for a finite `shape` > 0 (Marsaglia and Tsang 2000).

    With d = shape − 1/3 and t = z/√(9d), the value d·(1 + t)³ is accepted with probability
        exp(z²/2 + d·(1 − v + log v)),    v = (1 + t)³.
    The exponent is −3d∫₀ᵗ s³/(1 + s) ds ≥ −(3/4)·d·t⁴ / min(1, 1 + t), which usually decides.
    A draw for a shape below 1 is one for shape + 1, times a uniform draw to the power 1/shape.
    """
    factor = math.exp(math.log(1.0 - rng.random()) / shape) if shape < 1.0 else 1.0
    d = shape + (shape < 1.0) - 1.0 / 3.0
    scale = 1.0 / (3.0 * math.sqrt(d))
    while True:
        z, u = draw_standard_normal(rng), rng.random()
        t = scale * z
        v = (1.0 + t) * (1.0 + t) * (1.0 + t)
        # Negated comparisons end the loop for a shape that is NaN.
        if not u * min(1.0, 1.0 + t) <= z * z * t * t / 12.0 or (
            t > -1.0 and not math.log(1.0 - u) > 0.5 * z * z + d * (1.0 - v + math.log(v))
        ):
            return factor * d * v
