"""Monitors: one program that computes the named nodes as the model defines them.

It draws the marginalised and predictive variables that these nodes depend on.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.errors import Error, LimitError, ModelWarning, UsageError
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import NOT_A_NUMBER
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.language import parse_reference
from jagslite.planner.state import PlannerState
from jagslite.results.trace import Trace
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.warning_context import emit_warning

MAX_STORED_BYTES = 2_000_000_000


@dataclass(frozen=True)
class MonitorSpec:
    """A variable or a rectangular part of it. `refs` has the shape of one draw."""

    name: str
    refs: Ints
    indices: Sequence[Sequence[int] | Ints] = ()

    @staticmethod
    def from_array(name: str, refs: Ints) -> "MonitorSpec":
        if refs.shape == (1,):
            return MonitorSpec(name, refs.reshape(()))
        return MonitorSpec(name, refs, [range(1, extent + 1) for extent in refs.shape])


def resolve_monitor(graph: Graph, joint: Joint | None, text: str) -> MonitorSpec:
    """Return the nodes that `text` names. "deviance" is available only if `joint` is given."""
    if text in graph.arrays:  # the usual case needs no parser
        return MonitorSpec.from_array(text, graph.arrays[text].refs)
    try:
        reference = parse_reference(text)
        if joint and reference.name == "deviance" and "deviance" not in graph.arrays:
            return MonitorSpec("deviance", _build_deviance(joint).refs)
        array, subset = graph.select_elements(reference)
    except Error as error:
        raise UsageError(f"cannot monitor `{text}`: {error.cause}", fix=error.fix) from None
    if not reference.indices:
        return MonitorSpec.from_array(array.name, array.refs)
    shape = [
        n
        for n, index in zip(subset.shape, reference.indices, strict=True)
        if n > 1 or index is None
    ]
    return MonitorSpec(
        array.name,
        array.refs[subset.grid].reshape(shape),
        [axis.ravel() + 1 for axis in subset.grid],
    )


def get_default_monitors(graph: Graph) -> list[str]:
    """Return the variables with unobserved `~` nodes, or only those without data if any."""
    unknown = [
        factor.array
        for factor in sorted(graph.factors, key=lambda f: f.relation.index)
        if factor.x.is_symbolic.any()
    ]
    without_data = [array for array in unknown if array.data is None]
    selected = (
        without_data
        or unknown
        or [array for array in graph.arrays.values() if array.relation is not None]
    )
    return list(dict.fromkeys(array.name for array in selected))


def _build_deviance(joint: Joint) -> Expr:
    log_likelihoods = [values for _, values in joint.build_pointwise_log_likelihood()]
    if not log_likelihoods and not joint.observed:
        raise UsageError("the model has no observed node, so it has no deviance")
    return -2.0 * concatenate([*log_likelihoods, Expr(joint.dag, NO_NODES)]).sum()


def get_unknown_names(joint: Joint) -> list[str]:
    """Return the variables that hold a chain's position: those with a node that data inform."""
    return list(dict.fromkeys(factor.array.name for factor in joint.latent + joint.censored))


def check_memory_limit(
    specs: Mapping[str, MonitorSpec], draw_count: int, fix: str = "Use a fit with fewer draws."
) -> None:
    """Raise `LimitError` if `draw_count` draws of `specs`, over all chains, take too much."""
    byte_count = 8 * draw_count * sum(spec.refs.size for spec in specs.values())
    if byte_count > MAX_STORED_BYTES:
        largest = max(specs, key=lambda name: specs[name].refs.size)
        raise LimitError(
            f"these draws would take {byte_count / 1e9:,.1f} GB, most of it for `{largest}`; "
            f"the limit is {MAX_STORED_BYTES / 1e9:g} GB for one call",
            fix=fix,
        )


def flatten_refs(*groups: Mapping[str, MonitorSpec]) -> Ints:
    refs = (spec.refs.ravel() for group in groups for spec in group.values())
    return np.concatenate([NO_NODES, *refs])


def split_by_monitor(specs: Mapping[str, MonitorSpec], values: Floats) -> dict[str, Floats]:
    """Return a view of each monitor's part of the last axis of `values`, in its node's shape."""
    views, start = {}, 0
    for text, spec in specs.items():
        end = start + spec.refs.size
        views[text] = values[..., start:end].reshape(values.shape[:-1] + spec.refs.shape)
        start = end
    return views


def build_traces(specs: Mapping[str, MonitorSpec], rows: Floats) -> dict[str, Trace]:
    parts = split_by_monitor(specs, rows)
    return {text: Trace(parts[text], spec.name, spec.indices) for text, spec in specs.items()}


def warn_of_nan(graph: Graph, specs: Mapping[str, MonitorSpec], values: Floats) -> None:
    """Warn of each monitor's first defined element with NaN in `values`, (chain, draw, element)."""
    if not values.size or not np.isnan(values.min()):
        return
    for text, part in split_by_monitor(specs, np.isnan(values).mean(axis=(0, 1))).items():
        spec = specs[text]
        nan_fractions = np.where(spec.refs != NOT_A_NUMBER, part, 0).ravel()
        if not nan_fractions.any():
            continue
        position = int(np.argmax(nan_fractions > 0))
        name, relation = text, None
        if array := graph.arrays.get(spec.name):
            positions = np.unravel_index(position, [len(axis) for axis in spec.indices] or [1])
            index = [
                axis[int(k)] - 1 for axis, k in zip(spec.indices or [[1]], positions, strict=True)
            ]
            element = int(np.ravel_multi_index(index, array.refs.shape))
            name, relation = array.format_label(element), graph.find_relation(array, element)
        reason = "its formula, or a node that it reads, is undefined there"
        if relation and relation.distribution_spec:
            reason = f"a parameter of `{relation.distribution_spec.name}` is invalid there"
        cause = f"`{name}` is NaN in {100 * nan_fractions[position]:.3g}% of the draws: {reason}"
        fix = "The draws are kept. Change the model so that such values cannot arise."
        emit_warning(str(Error(cause, relation.position if relation else None, fix)), ModelWarning)


class Monitors:
    """The program's outputs are the values of the `traced` nodes, then those of the `averaged`."""

    def __init__(
        self,
        planner_state: PlannerState,
        traced: Mapping[str, MonitorSpec],
        averaged: Mapping[str, MonitorSpec] | None = None,
    ) -> None:
        self.traced, self.averaged = traced, averaged or {}
        refs = flatten_refs(traced, self.averaged)
        self.traced_count = sum(spec.refs.size for spec in traced.values())
        self.averaged_count = len(refs) - self.traced_count
        if planner_state.conditional_draws:
            nodes, draws = map(np.concatenate, zip(*planner_state.conditional_draws, strict=True))
            refs = planner_state.dag.substitute(refs, nodes, draws)
        self.program = Program(Expr(planner_state.dag, np.append(refs, NOT_A_NUMBER)))

    @classmethod
    def from_names(
        cls, compiled: CompiledModel, traced: Iterable[str], averaged: Iterable[str] = ()
    ) -> "Monitors":
        with np.errstate(all="ignore"):
            traced_specs, averaged_specs = (
                {text: resolve_monitor(compiled.graph, compiled.joint, text) for text in names}
                for names in (traced, averaged)
            )
            return cls(compiled.planner_state, traced_specs, averaged_specs)

    def compute_current_values(self, context: ChainContext) -> Floats:
        """Return the traced values at the current iteration of the chain with `context`."""
        registers = Registers(self.program, context)
        return registers.run(registers.prologue)[: self.traced_count]
