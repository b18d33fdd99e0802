"""The interface between transition kernels, their adaptation and a chain.

A `TransitionKernel` is immutable, and all chains share it. `init_state` gives one chain its
`KernelState`: compiled steps, bound to the named arrays that they update in place. Every step
leaves the posterior invariant by itself. `assignment` is the shortest example of a kernel.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.jit.compilation import BoundFunction
from jagslite.jit.pointers import Floats, allocate_padded_array, copy_to_padded_array
from jagslite.jit.random_streams import ChainContext


def allocate_scalar(value: float) -> Any:
    """Return a one-element array: a mutable scalar that Python and compiled code share.

    Its type is float64 if `value` is a float, and int64 if it is an integer or a Boolean.
    """
    scalar = allocate_padded_array(1, np.float64 if isinstance(value, float) else np.int64)
    scalar[0] = value
    return scalar


class TransitionInfo(NamedTuple):
    """Scalar statistics of the current iteration. Each is NaN until a kernel reports it."""

    # Of the last block that moved: in unconstrained space, and up to an additive constant.
    log_density: Floats
    energy: Floats  # the Hamiltonian at the point that NUTS selected
    diverging: Floats  # 1 if a NUTS trajectory diverged since the last kept draw, otherwise 0
    tree_depth: Floats  # the number of completed doublings of the NUTS trajectory


class KernelContext:
    """What all the kernels of one chain share."""

    def __init__(self, chain: ChainContext) -> None:
        self.chain = chain
        self.statistics: Floats = copy_to_padded_array([np.nan] * len(TransitionInfo._fields))
        self.info = TransitionInfo(*self.statistics[:, None])  # named views of `statistics`
        self.divergence_count = allocate_scalar(0)
        # Set at the end of warm-up, whose draws then say nothing about how the chain will mix.
        self.has_replaced_kernel = False
        self._registers: dict[Program, Registers] = {}

    @property
    def releases_gil(self) -> bool:
        return any(program.releases_gil for program in self._registers)

    @property
    def programs(self) -> list[Program]:
        return list(self._registers)

    def get_registers(self, program: Program) -> Registers:
        """Return the chain's registers for `program`, which live as long as this context."""
        if program not in self._registers:
            self._registers[program] = Registers(program, self.chain)
        return self._registers[program]


class AdaptationWindow(NamedTuple):
    """A warm-up window that has just ended. The first ends at iteration 0, before any step."""

    iteration: int
    is_final: bool


class Adaptation(Protocol):
    def update_parameters(self, window: AdaptationWindow) -> None:
        """Update the parameters of kernel states. All it carries over must be `warmup` arrays."""


class KernelState:
    """One chain's instance of a kernel.

    Attributes
    ----------
    steps
        Compiled functions, run in order in every iteration.
    parameters
        A named tuple of the arrays that affect later iterations. It may nest other named tuples.
        Scratch buffers and caches that can be recomputed exactly are left out.
    warmup
        The same for the arrays that only adaptation reads. They are not saved after warm-up.
    children
        The states that this one is composed of, by name.
    initialize
        Called once, when the chain has its initial values. A restored chain does not call it.
    restore
        Called once, when a restored chain has its saved arrays.
    adaptation
        Called at the end of every warm-up window.
    """

    def __init__(
        self,
        steps: Sequence[BoundFunction],
        *,
        parameters: tuple[Any, ...] = (),
        warmup: tuple[Any, ...] = (),
        children: Mapping[str, "KernelState"] | None = None,
        initialize: Callable[[], object] | None = None,
        restore: Callable[[], object] | None = None,
        adaptation: Adaptation | None = None,
    ) -> None:
        self.steps, self.parameters, self.warmup = steps, parameters, warmup
        self.children, self.initialize, self.adaptation = children or {}, initialize, adaptation
        self.restore = restore

    def iterate_states(self, prefix: str = "") -> Iterator[tuple[str, "KernelState"]]:
        """Yield this state and its descendants, each with the dotted prefix of its arrays."""
        yield prefix, self
        for name, child in self.children.items():
            yield from child.iterate_states(f"{prefix}{name}.")

    def collect_parameters(self) -> dict[str, np.ndarray]:
        """Return the `parameters` arrays of this state and its descendants, by dotted name."""
        return _flatten_records((name, state.parameters) for name, state in self.iterate_states())

    def collect_warmup_arrays(self) -> dict[str, np.ndarray]:
        """Return the `warmup` arrays of this state and its descendants, by dotted name."""
        return _flatten_records((name, state.warmup) for name, state in self.iterate_states())


class TransitionKernel(Protocol):
    def init_state(self, context: KernelContext) -> KernelState:
        """Allocate one chain's state. The chain's variables have no values yet."""


def _flatten_records(records: Iterator[tuple[str, Any]]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for prefix, record in records:
        for name, value in record._asdict().items() if record else ():
            if isinstance(value, np.ndarray):
                arrays[prefix + name] = value
            elif isinstance(value, tuple):
                arrays |= _flatten_records(iter([(f"{prefix}{name}.", value)]))
    return arrays
