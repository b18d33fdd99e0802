"""The kernel for the variables φ below a `cut` (Plummer 2015, "Cuts in Bayesian graphical models").

The cut distribution is p(θ | z) p(φ | θ, y). Other kernels sample θ from the first factor. One
transition K of φ after each change of θ does not give the second, since φ lags behind θ. This
kernel applies Kⁿ, whose result converges geometrically in n to a draw from p(φ | θ, y).

Warm-up chooses n. If the transitions have converged after n/4 steps and their autocorrelation has
decayed, φ(n) is as likely to be nearer to φ(n/4) as to φ(3n/4). A sequential sign test of this,
for each variable, doubles n. At the end of warm-up n is doubled once more, as a margin.

Non-centred effects keep their standardised coordinates when θ changes, as their old values may be
thousands of standard deviations from their new mean. If the new θ gives φ zero density, φ is first
redrawn from its prior until the density is positive.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.errors import ModelError
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array
from jagslite.jit.random_streams import ADAPTING, KEY, mix_bits
from jagslite.mcmc.composite import StepTable, build_cycle, build_step_table, run_steps
from jagslite.mcmc.kernel import (
    AdaptationWindow,
    KernelContext,
    KernelState,
    TransitionKernel,
    allocate_scalar,
)

MIN_TRANSITION_COUNT = 4
MAX_TRANSITION_COUNT = 4096
_MAX_REDRAW_COUNT = 10_000
# Until this iteration each window halves n, which the kernels needed before they were tuned.
_LAST_HALVING_ITERATION = 200
_SHORT_WARMUP_TRANSITION_COUNT = 64  # the least n if warm-up ends before that iteration
_FALSE_ALARM_ODDS = 200.0  # the approximate odds against a needless doubling


class CutParameters(NamedTuple):
    transition_count: Ints


class _SignTest(NamedTuple):
    sign_sums: Floats  # for each variable: the iterations in which φ(n/4) was farther, minus nearer
    sign_counts: Floats
    failure_count: Ints  # iterations of this window in which no φ of positive density was drawn


class _Module(NamedTuple):
    state: Floats
    state_indices: Ints
    variable_count: int
    snapshots: Floats  # (φ(n/4) or φ(3n/4), variable)
    threshold: float  # of the squared test statistic
    density_routine: Ints
    log_density: Floats
    start: StepTable
    transition: StepTable
    redraw: StepTable
    divergence_count: Ints
    diverging: Floats


class CutKernel(NamedTuple):
    start: Sequence[TransitionKernel]  # runs once after each change of θ
    kernels: Sequence[TransitionKernel]
    redraw: Sequence[TransitionKernel]
    density: Program
    state_indices: Ints  # of the variables that `kernels` update
    names: str  # of those variables, for messages

    def init_state(self, context: KernelContext) -> KernelState:
        start, transition, redraw = (
            build_cycle({f"kernel{k}": kernel.init_state(context) for k, kernel in enumerate(part)})
            for part in (self.start, self.kernels, self.redraw)
        )
        count, density = len(self.state_indices), context.get_registers(self.density)
        module = _Module(
            context.chain.state,
            self.state_indices,
            count,
            allocate_padded_array(2 * count),
            2.0 * math.log(_FALSE_ALARM_ODDS * count),
            density.prologue,
            density.outputs,
            build_step_table(start),
            build_step_table(transition),
            build_step_table(redraw),
            context.divergence_count,
            context.info.diverging,
        )
        parameters = CutParameters(allocate_scalar(MIN_TRANSITION_COUNT))
        test = _SignTest(
            allocate_padded_array(count), allocate_padded_array(count), allocate_scalar(0)
        )
        return KernelState(
            [_sample_module.bind(context.chain.buffer, module, parameters, test)],
            parameters=parameters,
            warmup=test,
            children={"start": start, "transition": transition, "redraw": redraw},
            adaptation=_CutAdaptation(parameters, test, self.names),
        )


class _CutAdaptation(NamedTuple):
    parameters: CutParameters
    test: _SignTest
    names: str

    def update_parameters(self, window: AdaptationWindow) -> None:
        count = self.parameters.transition_count
        is_early = window.iteration <= _LAST_HALVING_ITERATION
        if window.is_final:
            self._validate_warmup()
            count[0] = max(2 * count[0], _SHORT_WARMUP_TRANSITION_COUNT * is_early)
        elif is_early:
            count[0] = max(count[0] // 2, MIN_TRANSITION_COUNT)
            self.test.sign_sums[:] = self.test.sign_counts[:] = self.test.failure_count[:] = 0

    def _validate_warmup(self) -> None:
        if self.test.failure_count[0]:
            raise ModelError(
                f"for some values of a `cut`, no values of {self.names} have a positive density",
                fix="The part below a `cut` must be valid for every value of its argument.",
            )
        if self.parameters.transition_count[0] > MAX_TRANSITION_COUNT:
            raise ModelError(
                f"{self.names}, below a `cut`, did not converge in {MAX_TRANSITION_COUNT:,} "
                "transitions",
                fix="Check that the data or the priors identify these nodes.",
            )


@jit_helper
def _find_positive_density(context: Ints, module: _Module, key: int) -> bool:
    for attempt in range(_MAX_REDRAW_COUNT):
        run_routine(module.density_routine)
        if module.log_density[0] > -math.inf:
            return True
        context[KEY] = mix_bits(key - 1 - attempt)
        run_steps(module.redraw)
    return False


@jit_helper
def _update_sign_test(module: _Module, test: _SignTest) -> bool:
    """Add this iteration to `test`. If any variable then fails it, restart it and return True."""
    has_failed = False
    for k in range(module.variable_count):
        value = module.state[module.state_indices[k]]
        early, late = module.snapshots[k], module.snapshots[module.variable_count + k]
        sign = np.sign(abs(early - value) - abs(late - value))
        test.sign_sums[k] += sign
        test.sign_counts[k] += abs(sign)
        has_failed |= test.sign_sums[k] > math.sqrt(module.threshold * test.sign_counts[k])
    for k in range(module.variable_count if has_failed else 0):
        test.sign_sums[k] = test.sign_counts[k] = 0.0
    return has_failed


@native_function
def _sample_module(
    context: Ints, module: _Module, parameters: CutParameters, test: _SignTest
) -> int:
    chain_key, count = context[KEY], parameters.transition_count[0]
    key = mix_bits(chain_key + 1)
    run_steps(module.start)
    if _find_positive_density(context, module, key):
        divergences = module.divergence_count[0], module.diverging[0]
        for index in range(count):
            if index == count // 4:  # earlier transitions may start far in a tail, and are burn-in
                module.divergence_count[0], module.diverging[0] = divergences
            if index == count // 4 or index == 3 * count // 4:
                row_start = module.variable_count * (index > count // 2)
                for k in range(module.variable_count):
                    module.snapshots[row_start + k] = module.state[module.state_indices[k]]
            context[KEY] = mix_bits(key + index)
            run_steps(module.transition)
        if context[ADAPTING] and count <= MAX_TRANSITION_COUNT and _update_sign_test(module, test):
            parameters.transition_count[0] = 2 * count
    else:  # the conditional distribution does not exist
        test.failure_count[0] += 1
        for k in range(module.variable_count):
            module.state[module.state_indices[k]] = math.nan
    context[KEY] = chain_key
    return 0
