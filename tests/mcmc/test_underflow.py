"""A positive node is rounded up to the smallest float, but its logarithm is not.

A density that mixes the two could grow without bound there, and capture a chain.
"""

import itertools

import numpy as np
import pytest

import jagslite
from jagslite.mcmc.block import BlockKernel

LIKELIHOODS = [
    *("dnegbin(b / (1 + b), a)", "dnegbin(a / (a + b), a)", "dnegbin(1 / (1 + b), a)"),
    *("dgampois(a, b)", "dgampois(a / b, a)", "dpois(a / b)", "dpois(a / (a + b))"),
    *("dbin(a / (a + b), 9)", "dbin(1 / (1 + a / b), 9)", "dbetabin(a, b, 9)"),
    *("dgamma(a, b)", "dgamma(a, a / b)", "dweib(a, b)", "dweib(a, pow(b, -a))"),
    *("dt(0, a, b)", "dt(0, 1 / a, b)", "df(a, b)", "dlogis(0, a / b)", "dlnorm(log(a), 1 / b)"),
    *("dgen.gamma(a, b, 2)", "dnchisqr(a, b)", "dpar(a, b / (1 + b))"),
    *("dinvgamma(a, b)", "dinv.gauss(a, b)", "dgpar(0, a, b)"),
]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_density_is_negligible_where_parameters_underflow(likelihood):
    text = f"""model {{ for (i in 1:6) {{ y[i] ~ {likelihood} }}
      a ~ dgamma(0.01, 0.01)  b ~ dgamma(0.01, 0.01) }}"""
    data, samplers = {"y": [1, 4, 2, 7, 3, 3]}, {"a": "nuts", "b": "nuts"}
    model = jagslite.Model(text, data, chains=1, seed=1, samplers=samplers)
    kernel = next(k for k in model._compiled.planner_state.kernels if isinstance(k, BlockKernel))
    registers = model._runner.chains[0]._kernel_context.get_registers(kernel.density.program)

    def evaluate(position):
        registers.inputs[:] = position
        return registers.run(registers.prologue, registers.body)[0]

    highest = np.nanmax([evaluate(u) for u in itertools.product(np.arange(-3.0, 4), repeat=2)])
    for direction, distance in itertools.product([(1, 0), (0, 1), (1, 1)], [5e3, 5e4]):
        log_density = evaluate(-distance * np.array(direction))
        assert not highest < log_density < np.inf  # every kernel rejects NaN and infinity
