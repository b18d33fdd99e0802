"""Single-site Gibbs sampling (Geman and Geman 1984) of densely dependent discrete variables.

Each variable xᵢ in order is drawn from
    p(xᵢ = k | rest) ∝ exp(aᵢ(k) + s(x₁, …, xᵢ = k, …, xₙ)),
where aᵢ sums the terms that depend on xᵢ alone, and s sums those that depend on several variables.
All aᵢ(k) are computed once in a step. Only s is evaluated again for each candidate value.

If s consists of constraints, so that it is 0 or −∞, then all xᵢ are first drawn from exp(aᵢ) at
once. If they are feasible, that is an exact joint draw, whose probability does not depend on x.
Otherwise each variable's values are drawn from exp(aᵢ) without replacement until one is feasible.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.density.constraints import are_inequality_constraints
from jagslite.ir.algebra import Terms
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer
from jagslite.jit.random_streams import STATE, derive_rng
from jagslite.mcmc.categorical import build_log_weights, draw_categorical
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionKernel


class SingleSiteKernel(NamedTuple):
    unary_terms: Program  # a, as (variable, value)
    shared_terms: DensityProgram  # s
    rng_stream_id: int
    has_only_constraints: bool  # in s
    lower_bounds: Floats
    value_count: int  # of each variable, from its lower bound

    def init_state(self, context: KernelContext) -> KernelState:
        unary = context.get_registers(self.unary_terms)
        step = _step_single_site.bind(
            self.shared_terms.bind(context),
            self.rng_stream_id,
            self.has_only_constraints,
            self.lower_bounds,
            self.value_count,
            unary.prologue,
            unary.outputs,
            _Workspace(np.zeros(self.shared_terms.size), *np.zeros((2, self.value_count))),
        )
        return KernelState([step])


def build_single_site_kernel(terms: Terms, variables: Ints) -> TransitionKernel:
    """Return the kernel for `variables`, which are integers with finite bounds."""
    dag = terms.dag
    terms, dependency = terms.group_by_dependency(variables)
    is_shared = dependency == MULTIPLE_DEPENDENCIES
    log_weights = build_log_weights(terms.take(~is_shared), variables)
    return SingleSiteKernel(
        unary_terms=Program(log_weights),
        shared_terms=DensityProgram(
            Program(terms.take(is_shared).build_sum(), variables), dag.get_state_indices(variables)
        ),
        rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
        has_only_constraints=bool(are_inequality_constraints(terms)[is_shared].all()),
        lower_bounds=dag.low[variables],
        value_count=log_weights.shape[1],
    )


class _Workspace(NamedTuple):
    position: Floats
    shared_sums: Floats  # s at each value of one variable
    log_weights: Floats  # aᵢ + s, apart from the outputs, whose constants are written only once


@native_function
def _step_single_site(
    density: DensityFunction,
    rng_stream_id: int,
    has_only_constraints: bool,
    lower_bounds: Floats,
    value_count: int,
    unary_routine: Ints,
    unary_sums: Floats,
    workspace: _Workspace,
) -> int:
    rng, state = derive_rng(density.context, rng_stream_id), cast_to_floats(density.context[STATE])
    position, shared_sums, log_weights = workspace
    run_routine(unary_routine)
    load_position(density, position)
    if has_only_constraints:
        for i in range(density.size):
            k = draw_categorical(rng, offset_pointer(unary_sums, i * value_count), value_count)
            density.inputs[i] = lower_bounds[i] + k if k >= 0 else position[i]
        run_routine(density.body)
        if density.outputs[0] == 0.0:
            for i in range(density.size):
                state[density.state_indices[i]] = density.inputs[i]
            return 0
        copy_values(position, density.inputs, density.size)
    run_routine(density.body)
    current_sum = density.outputs[0]
    for i in range(density.size):
        copy_values(offset_pointer(unary_sums, i * value_count), log_weights, value_count)
        selected = -1
        for k in range(value_count):
            if has_only_constraints:
                selected = k = max(draw_categorical(rng, log_weights, value_count), 0)
            density.inputs[i], shared_sums[k] = lower_bounds[i] + k, current_sum
            if density.inputs[i] != position[i] and log_weights[k] > -np.inf:
                run_routine(density.body)
                shared_sums[k] = density.outputs[0]
            log_weights[k] += shared_sums[k]
            if has_only_constraints and shared_sums[k] == 0.0:
                break
        if not has_only_constraints:
            selected = draw_categorical(rng, log_weights, value_count)
        if selected >= 0 and abs(log_weights[selected]) < np.inf:
            position[i], current_sum = lower_bounds[i] + selected, shared_sums[selected]
        state[density.state_indices[i]] = density.inputs[i] = position[i]
    return 0
