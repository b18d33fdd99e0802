"""Jumps between submodels, in a product space with pseudo-priors that warm-up learns.

Submodel k has coordinates uₖ, a joint density π(k, uₖ) and an affine map uₖ = mₖ + Aₖεₖ under which
its posterior is near N(0, I) (Green 2003, "Trans-dimensional Markov chain Monte Carlo"). Each εₖ is
a subvector of one vector ε, with an element for each parameter of the model. The elements that the
current submodel lacks have the pseudo-prior N(0, 1) (Carlin and Chib 1995). An iteration
    1. updates uₖ with the sampler of the current submodel k,
    2. computes εₖ from uₖ, and draws the rest of ε from its pseudo-prior,
    3. draws k given ε, in proportion to wₖ = π(k, mₖ + Aₖεₖ)·|Aₖ| / N(εₖ; 0, I),
    4. sets the model's variables, and draws those that submodel k does not use from their priors.
The posterior is invariant for any maps. For normal posteriors and exact maps, wₖ is the posterior
probability of k, so the draws of k are independent. During warm-up every submodel's sampler runs.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, call_address, offset_pointer
from jagslite.jit.random_streams import ADAPTING, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.categorical import draw_categorical
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar
from jagslite.mcmc.submodel import SubmodelKernel, SubmodelState

_UPDATE, _STANDARDIZE, _EVALUATE, _EXPORT, _FUNCTION_COUNT = range(5)
_INTERIM_FIT_ITERATION = 200  # so that the selectors also move during a long warm-up


class JumpParameters(NamedTuple):
    current: Ints  # the index of the current submodel


class _Submodels(NamedTuple):
    submodel_count: int
    addresses: Ints  # (submodel, function, address of the function or of its arguments)
    store_routines: Ints  # (submodel, field of a routine)
    routine_size: int
    is_started: Ints
    log_weights: Floats
    residual_count: int
    residuals: Floats


class ModelJumpKernel(NamedTuple):
    submodels: tuple[SubmodelKernel, ...]
    rng_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        return _ModelJumpState(self, context)


class _ModelJumpState(KernelState):
    parameters: JumpParameters

    def __init__(self, kernel: ModelJumpKernel, context: KernelContext) -> None:
        self._kernel, self._chain, count = kernel, context.chain, len(kernel.submodels)
        keys = np.unique(np.concatenate([each.coordinate_keys for each in kernel.submodels]))
        residuals, log_weights = np.zeros(len(keys)), np.zeros(count)
        self._is_started = np.zeros(count, np.int64)
        self._states = states = [
            SubmodelState(
                each,
                context,
                keys.searchsorted(each.coordinate_keys),
                residuals,
                log_weights[k : k + 1],
                self._is_started[k : k + 1],
            )
            for k, each in enumerate(kernel.submodels)
        ]
        functions = [(s.steps[0], s.standardize, s.evaluate, s.export) for s in states]
        submodels = _Submodels(
            submodel_count=count,
            addresses=np.array([[f.addresses for f in row] for row in functions], np.int64),
            store_routines=np.array([state.store_routine for state in states]),
            routine_size=len(states[0].store_routine),
            is_started=self._is_started,
            log_weights=log_weights,
            residual_count=len(keys),
            residuals=residuals,
        )
        parameters = JumpParameters(allocate_scalar(0))
        step = _step_model_jump.bind(
            context.chain.buffer, kernel.rng_stream_id, parameters.current, submodels
        )
        children: dict[str, KernelState] = {f"submodel{k}": s for k, s in enumerate(states)}
        # The last child adapts last, when the submodels have redefined their coordinates.
        children["maps"] = KernelState([], adaptation=self)
        super().__init__([step], parameters=parameters, children=children, initialize=self._start)

    def _start(self) -> None:
        """Start every submodel, and select the one that has the selectors' initial values."""
        match_counts = []
        for state, kernel in zip(self._states, self._kernel.submodels, strict=True):
            state.find_start()
            values = self._chain.state[kernel.export.stored_indices]
            match_counts.append(np.count_nonzero(values == kernel.fixed_values))
        self.parameters.current[0] = np.argmax(np.where(self._is_started, match_counts, -1))

    def update_parameters(self, window: AdaptationWindow) -> None:
        """Fit the maps, and select a submodel by its estimated mass.

        If jumps are rare, chains then differ as far as the masses allow, and R-hat shows it.
        """
        if not window.is_final and window.iteration != _INTERIM_FIT_ITERATION:
            return
        log_masses = np.array([state.fit_map(window.iteration) for state in self._states])
        if np.isfinite(log_masses.max()):
            rng = np.random.default_rng([self._chain.key % 2**63, window.iteration])
            self.parameters.current[0] = np.argmax(log_masses + rng.gumbel(size=len(log_masses)))


@jit_helper(forceinline=True)
def _call_function(submodels: _Submodels, k: int, function_index: int) -> None:
    addresses = offset_pointer(submodels.addresses, 2 * (_FUNCTION_COUNT * k + function_index))
    call_address(addresses[0], (addresses[1],))


@native_function
def _step_model_jump(
    context: Ints, rng_stream_id: int, current: Ints, submodels: _Submodels
) -> int:
    for k in range(submodels.submodel_count):
        if k == current[0] or (context[ADAPTING] and submodels.is_started[k]):
            _call_function(submodels, k, _UPDATE)
    rng = derive_rng(context, rng_stream_id)
    for i in range(submodels.residual_count):
        submodels.residuals[i] = draw_standard_normal(rng)
    _call_function(submodels, current[0], _STANDARDIZE)
    for k in range(submodels.submodel_count):
        _call_function(submodels, k, _EVALUATE)
    selected = draw_categorical(rng, submodels.log_weights, submodels.submodel_count)
    if selected >= 0 and selected != current[0]:
        run_routine(offset_pointer(submodels.store_routines, selected * submodels.routine_size))
        current[0] = selected
    _call_function(submodels, current[0], _EXPORT)
    return 0
