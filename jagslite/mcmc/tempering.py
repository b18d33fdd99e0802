"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022,
"Non-reversible parallel tempering: a scalable highly parallel MCMC scheme").

A chain holds N replicas. Replica i has the target πᵢ at the inverse temperature βᵢ, from the
reference distribution (β₀ ≈ 0) to the posterior (β = 1), whose state is that of the chain. A scan
    1. replaces x₀ by an independent draw from the reference, if that meets the constraints;
    2. updates each replica with its own instance of the plan's kernels;
    3. for all even i in even scans, and all odd i in odd scans, swaps xᵢ and xᵢ₊₁ with probability
           min(1, πᵢ(xᵢ₊₁) · πᵢ₊₁(xᵢ) / (πᵢ(xᵢ) · πᵢ₊₁(xᵢ₊₁))).
Each step leaves ∏ᵢ πᵢ(xᵢ) invariant. Step 1 is rejection sampling with a bounded number of
attempts, so it is a mixture of an exact draw and the identity, with weights that are free of x₀.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.ir.expr import Expr
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import (
    Floats,
    Ints,
    allocate_padded_array,
    call_address,
    cast_to_floats,
    cast_to_ints,
    offset_pointer,
)
from jagslite.jit.random_streams import (
    ADAPTING,
    ITERATION,
    KEY,
    STATE,
    ChainContext,
    derive_rng,
    mix_bits,
)
from jagslite.mcmc.adaptation.tempering_schedule import build_initial_schedule, equalize_rejection
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.composite import StepTable, build_cycle, build_step_table, run_steps
from jagslite.mcmc.density_function import DensityFunction, DensityProgram, copy_values
from jagslite.mcmc.kernel import (
    AdaptationWindow,
    KernelContext,
    KernelState,
    TransitionKernel,
    allocate_scalar,
)

_MAX_REFERENCE_ATTEMPTS = 16


class TemperingKernel(NamedTuple):
    kernels: tuple[TransitionKernel, ...]  # these read log β from the state
    swap_density: Expr  # the terms of log π that depend on log β
    density: DensityProgram  # computes them, with log β as its only input
    # The state indices of the adapted parameters of non-centring, which stay with their replica.
    unswapped_indices: Ints
    after_swap: tuple[AssignmentKernel, ...]  # recompute the coordinates that use those parameters
    reference_draw: tuple[AssignmentKernel, ...]  # set the variables, then their coordinates
    reference_check: Program  # its output is finite if that draw is accepted
    replica_count: int
    scan_count: int  # in each iteration; even, so that the parity of scans alternates
    last_schedule_iteration: int  # later windows adapt only the kernels
    rng_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        return TemperingState(self, context)


class _Replicas(NamedTuple):
    replica_count: int
    contexts: Ints  # the address of each replica's context buffer
    updates: Ints  # (replica, function or arguments), as are the next two
    after_swaps: Ints
    evaluations: Ints
    log_beta_index: int
    swapped_count: int
    swapped_indices: Ints
    # (replica, own or partner's β): log π at the replica's state, up to terms that are free of β
    log_densities: Floats


class _Reference(NamedTuple):
    draw: StepTable
    check: Ints
    check_output: Floats
    state_size: int
    backup: Floats


class TemperingParameters(NamedTuple):
    states: Floats  # (replica, variable), without the last replica


class SwapCounters(NamedTuple):
    rejection_totals: Floats  # for each pair of consecutive replicas, in the current window
    scan_count: Ints


class TemperingState(KernelState):
    parameters: TemperingParameters
    warmup: SwapCounters

    def __init__(self, kernel: TemperingKernel, context: KernelContext) -> None:
        chain, count, size = context.chain, kernel.replica_count, len(context.chain.state)
        self._kernel, self._chain = kernel, chain
        parameters = TemperingParameters(np.zeros((count - 1, size)))
        self._contexts = [
            KernelContext(ChainContext(state, chain.key))
            for state in (*parameters.states, chain.state)
        ]
        # The statistics and divergences of the chain are those of the posterior's replica.
        self._contexts[-1].info = context.info
        self._contexts[-1].divergence_count = context.divergence_count
        context.get_registers(kernel.density.program)  # so that `releases_gil` reflects its cost

        updates = [_init_cycle(kernel.kernels, each) for each in self._contexts]
        after_swaps = [_init_cycle(kernel.after_swap, each) for each in self._contexts]
        log_densities = allocate_padded_array(2 * count)
        self._steps = [
            [_run_table.bind(build_step_table(state)) for state in updates],
            [_run_table.bind(build_step_table(state)) for state in after_swaps],
            [
                _evaluate_pair.bind(kernel.density.bind(each), pair)
                for each, pair in zip(self._contexts, log_densities.reshape(-1, 2), strict=True)
            ],
        ]
        tables = np.array([[step.addresses for step in steps] for steps in self._steps])
        self._log_beta_index = int(kernel.density.state_indices[0])
        swapped = np.setdiff1d(np.arange(size), [*kernel.unswapped_indices, self._log_beta_index])
        replicas = _Replicas(
            replica_count=count,
            contexts=np.array([each.chain.buffer.ctypes.data for each in self._contexts]),
            updates=tables[0],
            after_swaps=tables[1],
            evaluations=tables[2],
            log_beta_index=self._log_beta_index,
            swapped_count=len(swapped),
            swapped_indices=swapped,
            log_densities=log_densities,
        )
        draw = _init_cycle(kernel.reference_draw, self._contexts[0])
        self._retained_states = draw, after_swaps  # compiled code holds their addresses
        check = self._contexts[0].get_registers(kernel.reference_check)
        reference = _Reference(
            build_step_table(draw), check.prologue, check.outputs, size, np.zeros(size)
        )
        counters = SwapCounters(allocate_padded_array(count - 1), allocate_scalar(0))
        step = _step_tempering.bind(
            chain.buffer, kernel.rng_stream_id, kernel.scan_count, replicas, reference, counters
        )
        super().__init__(
            [step],
            parameters=parameters,
            warmup=counters,
            children={f"replica{index}": state for index, state in enumerate(updates)},
            initialize=self._initialize_replicas,
            adaptation=self,
        )

    @property
    def log_betas(self) -> Floats:
        return np.append(self.parameters.states[:, self._log_beta_index], 0.0)

    def _initialize_replicas(self) -> None:
        states = self.parameters.states
        states[:] = self._chain.state
        states[:, self._log_beta_index] = build_initial_schedule(len(states) + 1)[:-1]

    def update_parameters(self, window: AdaptationWindow) -> None:
        """Adapt the schedule. The chain calls this before the adaptations of the replicas."""
        for context in self._contexts:  # so that a restored chain adapts with the same streams
            context.chain.buffer[KEY], context.chain.iteration = self._chain.key, window.iteration
        totals, scan_count = self.warmup
        is_early = window.iteration <= self._kernel.last_schedule_iteration and not window.is_final
        if scan_count[0] and is_early:
            schedule = equalize_rejection(self.log_betas, 2 * totals / scan_count[0])
            self.parameters.states[:, self._log_beta_index] = schedule[:-1]
        totals[:], scan_count[0] = 0.0, 0


def _init_cycle(kernels: tuple[TransitionKernel, ...], context: KernelContext) -> KernelState:
    return build_cycle({f"kernel{k}": each.init_state(context) for k, each in enumerate(kernels)})


@native_function
def _run_table(steps: StepTable) -> int:
    run_steps(steps)
    return 0


@native_function
def _evaluate_pair(density: DensityFunction, values: Floats) -> int:
    """Replace each of the two values of log β in `values` by the log density at it."""
    run_routine(density.prologue)
    for k in range(2):
        density.inputs[0] = values[k]
        run_routine(density.body)
        values[k] = density.outputs[0]
    return 0


@jit_helper(forceinline=True)
def _call_step(addresses: Ints, replica: int) -> None:
    call_address(addresses[2 * replica], (addresses[2 * replica + 1],))


@native_function
def _step_tempering(
    context: Ints,
    rng_stream_id: int,
    scan_count: int,
    replicas: _Replicas,
    reference: _Reference,
    counters: SwapCounters,
) -> int:
    rng = derive_rng(context, rng_stream_id)
    key = mix_bits(mix_bits(context[KEY] + context[ITERATION]) + rng_stream_id)
    for scan in range(scan_count):
        for i in range(replicas.replica_count):
            replica = cast_to_ints(replicas.contexts[i])
            replica[KEY] = key = mix_bits(key)
            replica[ITERATION], replica[ADAPTING] = context[ITERATION], context[ADAPTING]
            if i == 0:
                _draw_reference(replica, reference)
            _call_step(replicas.updates, i)
        for i in range(scan % 2, replicas.replica_count - 1, 2):
            acceptance = _compute_swap_probability(replicas, i)
            counters.rejection_totals[i] += 1.0 - acceptance
            if rng.random() < acceptance:
                _swap_states(replicas, i)
        counters.scan_count[0] += 1
    return 0


@jit_helper
def _draw_reference(context: Ints, reference: _Reference) -> None:
    if not reference.draw.step_count:
        return
    state = cast_to_floats(context[STATE])
    copy_values(state, reference.backup, reference.state_size)
    for _ in range(_MAX_REFERENCE_ATTEMPTS):
        context[KEY] = mix_bits(~context[KEY])
        run_steps(reference.draw)
        run_routine(reference.check)
        if math.isfinite(reference.check_output[0]):
            return
    copy_values(reference.backup, state, reference.state_size)


@jit_helper(forceinline=True)
def _get_state(replicas: _Replicas, replica: int) -> Floats:
    state: Floats = cast_to_floats(cast_to_ints(replicas.contexts[replica])[STATE])
    return state


@jit_helper
def _compute_swap_probability(replicas: _Replicas, i: int) -> float:
    values = offset_pointer(replicas.log_densities, 2 * i)
    values[0] = values[3] = _get_state(replicas, i)[replicas.log_beta_index]
    values[1] = values[2] = _get_state(replicas, i + 1)[replicas.log_beta_index]
    _call_step(replicas.evaluations, i)
    _call_step(replicas.evaluations, i + 1)
    log_ratio = (values[1] - values[0]) + (values[3] - values[2])
    return 0.0 if math.isnan(log_ratio) else math.exp(min(log_ratio, 0.0))


@jit_helper
def _swap_states(replicas: _Replicas, i: int) -> None:
    first, second = _get_state(replicas, i), _get_state(replicas, i + 1)
    for k in range(replicas.swapped_count):
        index = replicas.swapped_indices[k]
        first[index], second[index] = second[index], first[index]
    _call_step(replicas.after_swaps, i)
    _call_step(replicas.after_swaps, i + 1)
