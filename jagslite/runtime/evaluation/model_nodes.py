"""The draws of any node of a fitted model, monitored or not."""

from collections.abc import Mapping

import numpy as np

from jagslite.errors import format_suggestion
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats, Ints
from jagslite.results.draws import Draws, NotMonitoredError
from jagslite.results.trace import Labels, Trace
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.draw_evaluation import (
    Posterior,
    evaluate_draws,
    find_inputs,
)
from jagslite.runtime.monitors import (
    MonitorSpec,
    build_traces,
    flatten_refs,
    resolve_monitor,
    warn_of_nan,
)
from jagslite.runtime.storage.run_record import RunRecord


def resolve_part(
    compiled: CompiledModel, text: str, labels: Mapping[str, Labels]
) -> tuple[MonitorSpec, MonitorSpec]:
    """Return the variable that `text` names, and the part of it that its subscripts select."""
    graph, name = compiled.graph, text.partition("[")[0].strip()
    if name not in graph.arrays and name not in graph.data and name != "deviance":
        fix = format_suggestion(name, graph.arrays) or "`fit.derive_nodes` defines new nodes."
        raise NotMonitoredError(f"the model has no node `{name}`", fix=fix)
    with np.errstate(all="ignore"):
        entire = resolve_monitor(graph, compiled.joint, name)
    shape = entire.refs.shape
    offsets = Trace(np.arange(float(entire.refs.size)).reshape(1, 1, *shape), name, entire.indices)
    try:
        selected = Draws({name: offsets}, labels=labels).get_trace(text)
    except NotMonitoredError:
        extents = f"`{name}[{','.join(f'1:{n}' for n in shape)}]`" if shape else f"scalar `{name}`"
        raise NotMonitoredError(f"`{text}` is not within the model's {extents}") from None
    refs = np.asarray(entire.refs.ravel()[selected.values[0, 0].astype(np.int64)])
    return entire, MonitorSpec(name, refs, selected.indices)


def compute_trace(
    compiled: CompiledModel, posterior: Posterior, record: RunRecord, spec: MonitorSpec
) -> Trace:
    specs = {spec.name: spec}
    values = compute_node_draws(compiled, posterior, record, spec.refs.ravel())
    warn_of_nan(compiled.graph, specs, values)
    return build_traces(specs, values)[spec.name]


def compute_node_draws(
    compiled: CompiledModel, posterior: Posterior, record: RunRecord, refs: Ints
) -> Floats:
    """Return joint draws of the model's `refs`, as (chain, draw, ref).

    Monitored deterministic nodes are read as they are, which can save a replay.
    """
    with np.errstate(all="ignore"):
        graph, joint = compiled.graph, compiled.joint
        monitored = {text: resolve_monitor(graph, joint, text) for text in record.request.monitor}
        if np.isin(refs, flatten_refs(monitored)).all():
            return posterior.read_draws(refs)
        x = Expr(graph.dag, refs)
        variables = find_inputs(x)
        return evaluate_draws(x, variables, posterior.read_draws(variables), posterior.keys)
