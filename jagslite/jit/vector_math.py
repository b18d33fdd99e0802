"""`exp` and `log` without branches or library calls, so that loops over them vectorise."""

import math

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import cast_bits_to_float, cast_float_to_bits

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = 2.2250738585072014e-308
_vectorizable = jit_helper(forceinline=True, fastmath={"contract"})


@_vectorizable
def exp(x: float) -> float:
    """Return e^x as 2^k · e^r with |r| ≤ ln(2)/2, and e^r from its Taylor series.

    The result is 0 only at -inf. Since 0 times anything is 0, an underflow to 0 would otherwise
    hide the overflow of another factor.
    """
    clamped = -745.0 if x < -745.0 else x
    clamped = -746.0 if x == -math.inf else clamped
    clamped = 710.0 if clamped > 710.0 else clamped
    shifted = clamped * 1.4426950408889634 + _ROUNDING_SHIFT
    k = shifted - _ROUNDING_SHIFT
    r = (clamped - k * _LN2_HIGH) - k * _LN2_LOW
    r2 = r * r
    r4 = r2 * r2
    low = (1 / 2 + r * (1 / 6)) + r2 * (1 / 24 + r * (1 / 120))
    middle = (1 / 720 + r * (1 / 5040)) + r2 * (1 / 40320 + r * (1 / 362880))
    high = (1 / 3628800 + r * (1 / 39916800)) + r2 * (1 / 479001600 + r * (1 / 6227020800))
    series = 1.0 + (r + r2 * (low + r4 * (middle + r4 * high)))
    # Two factors, so that results which overflow or are subnormal are correct.
    power = cast_float_to_bits(shifted) - cast_float_to_bits(_ROUNDING_SHIFT)
    half = power >> 1
    scaled: float = series * cast_bits_to_float((half + 1023) << 52)
    return scaled * float(cast_bits_to_float((power - half + 1023) << 52))


@_vectorizable
def _log_near_one(f: float) -> float:
    """Return log(1 + f) = 2 artanh(f / (2 + f)), for 1 + f between √½ and √2."""
    s = f / (2.0 + f)
    z = s * s
    z2 = z * z
    z4 = z2 * z2
    low = (2 / 3 + z * (2 / 5)) + z2 * (2 / 7 + z * (2 / 9))
    middle = (2 / 11 + z * (2 / 13)) + z2 * (2 / 15 + z * (2 / 17))
    return f - s * (f - z * (low + z4 * (middle + z4 * (2 / 19 + z * (2 / 21)))))


@_vectorizable
def log(x: float) -> float:
    is_subnormal = x < _SMALLEST_NORMAL
    bits = cast_float_to_bits(x * 2.0**54 if is_subnormal else x)
    power = (bits - _SQRT_HALF_BITS) >> 52
    k = cast_bits_to_float(cast_float_to_bits(_ROUNDING_SHIFT) + power) - (
        _ROUNDING_SHIFT + 54 if is_subnormal else _ROUNDING_SHIFT
    )
    fraction = cast_bits_to_float(bits - (power << 52))
    result: float = k * _LN2_HIGH + (_log_near_one(fraction - 1.0) + k * _LN2_LOW)
    result = result if x < math.inf else x
    result = result if x > 0.0 else math.nan
    return -math.inf if x == 0.0 else result


@_vectorizable
def softplus(x: float) -> float:
    """Return log(1 + e^x), accurately in both tails."""
    e = exp(-abs(x))
    is_large = e > 0.4142135623730951
    tail = _log_near_one(0.5 * e - 0.5 if is_large else e) + (math.log(2.0) if is_large else 0.0)
    return tail + (x if x > 0.0 else 0.0)


@_vectorizable
def ilogit(x: float) -> float:
    e = exp(-abs(x))
    return (1.0 if x > 0.0 else e) / (1.0 + e)
