"""Argument passing to native functions, and the random streams that they derive."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from jagslite.jit.compilation import get_address, native_function, pack_record
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ITERATION, ChainContext, derive_rng


class ScaleArguments(NamedTuple):
    factor: float
    is_selected: Mask
    x: Floats


@native_function
def _scale_elements(arguments: ScaleArguments, count: int, negate: bool) -> int:
    for i in range(count):
        if arguments.is_selected[i]:
            arguments.x[i] *= -arguments.factor if negate else arguments.factor
    return -count


@native_function
def _fill_uniforms(context: Ints, iteration_count: int, stream_count: int, output: Floats) -> int:
    for t in range(iteration_count):
        context[ITERATION] = t
        for stream_id in range(stream_count):
            rng = derive_rng(context, stream_id)
            for k in range(2):
                output[2 * (t * stream_count + stream_id) + k] = rng.random()
    return 0


def test_native_function_receives_every_argument_type():
    arguments = ScaleArguments(1.5, np.array([True, False, True]), np.ones(3))
    assert _scale_elements(arguments, 3, False) == -3
    assert _scale_elements.bind(pack_record(arguments), 2, True)() == -2
    assert arguments.x.tolist() == [-2.25, 1, 1.5]


@pytest.mark.parametrize("x", [np.ones(2, np.float32), np.ones(2, int), np.ones(4)[::2]])
def test_native_function_rejects_wrong_dtype_or_strides(x):
    with pytest.raises(TypeError):
        _scale_elements(ScaleArguments(1.0, np.ones(2, bool), x), 2, False)


def test_get_address_accepts_read_only_array():
    x = np.ones(3)
    x.flags.writeable = False
    assert get_address(x) == x.ctypes.data


def create_context_buffer(key):
    context = ChainContext(np.zeros(1), key)
    return context.buffer


def draw_uniforms(key, iteration_count=200, stream_count=200):
    output = np.empty((iteration_count, stream_count, 2))
    _fill_uniforms(create_context_buffer(key), iteration_count, stream_count, output)
    return output


def test_derived_stream_is_independent_of_earlier_draws():
    np.testing.assert_array_equal(draw_uniforms(7, 5, 3), draw_uniforms(7)[:5, :3])


def test_adjacent_streams_are_uniform_and_independent():
    u = draw_uniforms(7)
    assert len(np.unique(u)) == u.size
    assert stats.kstest(u[..., 0].ravel(), "uniform").pvalue > 1e-4
    for a, b in [
        (u[1:], u[:-1]),
        (u[:, 1:], u[:, :-1]),
        (u[..., 0], u[..., 1]),
        (u, draw_uniforms(-7)),
    ]:
        cell_counts = np.bincount((8 * (8 * a).astype(int) + (8 * b).astype(int)).ravel())
        assert stats.chisquare(cell_counts).pvalue > 1e-4


@native_function
def _fill_normals(context: Ints, count: int, output: Floats) -> int:
    rng = derive_rng(context, 0)
    for i in range(count):
        output[i] = rng.standard_normal()
    return 0


def test_derived_generator_matches_numpy_sfc64():
    context, actual = create_context_buffer(7), np.empty(100)
    _fill_normals(context, 0, actual)  # only seeds the generator
    bit_generator = np.random.SFC64()
    seeded_state = context[-5:-1].view(np.uint64).copy()
    bit_generator.state = bit_generator.state | {"state": {"state": seeded_state}}
    _fill_normals(context, len(actual), actual)
    np.testing.assert_allclose(actual, np.random.Generator(bit_generator).standard_normal(100))


def test_get_address_matches_numpy_for_views_and_rejects_scalars():
    x = np.ones((4, 3))
    for view in (x, x[2:], x[1, 1:], x[3, 2, ...], x.view(np.int64), x[:0]):
        assert get_address(view) == view.ctypes.data
    with pytest.raises(TypeError):
        get_address(np.float64(1.0))
