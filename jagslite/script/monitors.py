"""Monitors with JAGS's semantics: each has its own first iteration, thinning and type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jagslite.errors import UsageError
from jagslite.jit.pointers import Floats
from jagslite.model import Model
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace
from jagslite.runtime.run import Run

MODULES = (
    "basemod",
    "bugs",
    "dic",
    "glm",
    "lecuyer",
    "mix",
    "msm",
    "runjags",
    "vonmises",
    "wiener",
)
JAGS_VERSION = "4.3.2"  # the release whose scripts and modules are supported
KINDS = ("trace", "mean", "variance")
_MIN_ADAPTATION_ITERATIONS = 1000  # before the first draw, even if fewer were requested
_MAX_CHUNK_VALUES = 20_000_000


def require_module(name: str) -> None:
    if name not in MODULES:
        raise UsageError(f"there is no module {name!r}; these are built in: {', '.join(MODULES)}")


@dataclass(eq=False)
class Monitor:
    """Records `node` at iterations `first`, `first + thin`, …"""

    node: str
    kind: str
    first: int
    thin: int
    is_pooled: bool = False  # a statistic of the dic module, which is averaged over chains
    count: int = 0
    names: Sequence[str] = ()  # of the observed nodes, for a pooled mean
    _template: Trace | None = None
    _parts: list[Floats] = field(default_factory=list)
    _mean: Floats | float = 0.0
    _squares: Floats | float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UsageError(f"a monitor's type is one of {', '.join(KINDS)}, not {self.kind!r}")

    @property
    def iterations(self) -> range:
        return range(self.first, self.first + self.count * self.thin, self.thin)

    @np.errstate(all="ignore")
    def add_draws(self, trace: Trace, iterations: range) -> None:
        """Record the draws of `trace`, made at `iterations`, that this monitor's thinning keeps."""
        first_index = (self.iterations.stop - iterations.start) // iterations.step
        values = trace.values[:, first_index :: self.thin // iterations.step]
        if not (new_count := values.shape[1]):
            return
        self._template, self.count = replace(trace, values=np.empty(0)), self.count + new_count
        if self.kind == "trace":
            self._parts.append(values.copy())
            return
        mean = values.mean(axis=1, keepdims=True)
        between_squares = (
            (mean - self._mean) ** 2 * (self.count - new_count) * new_count / self.count
        )
        self._squares += ((values - mean) ** 2).sum(axis=1, keepdims=True) + between_squares
        self._mean += (mean - self._mean) * new_count / self.count

    def build_trace(self) -> Trace:
        """Return the recorded draws. A mean or variance is returned as a single draw."""
        if self._template is None:
            raise UsageError(f"the monitor of `{self.node}` has no draws yet")
        if self.kind == "trace":
            return replace(self._template, values=np.concatenate(self._parts, axis=1))
        variance = self._squares / (self.count - 1 or np.nan)
        values = self._mean if self.kind == "mean" else variance
        return replace(self._template, values=np.asarray(values))


class Sampler:
    """A model that counts iterations as JAGS does."""

    def __init__(self, model: Model) -> None:
        self.model, self.iteration = model, 0

    def create_monitor(self, node: str, kind: str = "trace", thin: int = 1) -> Monitor:
        """Return a monitor of `node` that starts at the next iteration.

        `pD`, and the mean `deviance` of each observed node, are as in JAGS's dic module.
        """
        is_builtin = node not in self.model.graph.arrays
        is_pooled = is_builtin and (node == "pD" or (node, kind) == ("deviance", "mean"))
        if is_builtin and node in ("popt", "WAIC"):
            raise UsageError(f"`{node}` is not supported", fix="A fit has `loo()` and `waic()`.")
        if is_pooled and node == "pD" and (self.model.chains < 2 or kind == "variance"):
            raise UsageError("`pD` needs two chains or more, and the type trace or mean")
        return Monitor(node, kind, self.iteration + 1, thin, is_pooled)

    def get_parameters(self) -> dict[str, Floats]:
        """Return the current (chain, *shape) values of unobserved `~` nodes; others are NaN."""
        masks: dict[str, np.ndarray] = {}
        for factor in self.model.graph.factors:
            if factor.x.is_symbolic.any():
                mask = masks.setdefault(factor.array.name, np.zeros(factor.array.refs.shape, bool))
                mask.reshape(-1)[factor.elements] |= factor.x.is_symbolic
        values = self.model.values(masks)
        return {
            name: np.where(mask, values[name].reshape(-1, *mask.shape), np.nan)
            for name, mask in masks.items()
        }

    def complete_adaptation(self) -> None:
        """Run uncounted iterations up to `_MIN_ADAPTATION_ITERATIONS`, if still adapting."""
        if self.model.adapting:
            self.model.update(max(_MIN_ADAPTATION_ITERATIONS - self.model.iteration, 0))

    def update(self, iterations: int, monitors: Sequence[Monitor] = ()) -> None:
        """Run `iterations` iterations, and record the draws that `monitors` require."""
        end = self.iteration + iterations
        if monitors and iterations:
            self.complete_adaptation()
        while monitors and (next_iteration := min(m.iterations.stop for m in monitors)) <= end:
            step = math.gcd(
                *(n for m in monitors for n in (m.thin, m.iterations.stop - next_iteration))
            )
            width = self._sample_chunk(1, next_iteration - self.iteration, monitors, step)
            max_draws = max(_MAX_CHUNK_VALUES // width, 1)
            while draws := min((end - self.iteration) // step, max_draws):
                self._sample_chunk(draws, step, monitors, step)
        self.model.update(end - self.iteration)
        self.iteration = end

    def _sample_chunk(self, draws: int, thin: int, monitors: Sequence[Monitor], step: int) -> int:
        """Sample `draws` draws into `monitors`, and return the number of values in one draw."""
        nodes = [monitor.node for monitor in monitors if not monitor.is_pooled]
        fit = self.model.sample(draws, nodes or "deviance", thin, check=False)
        if fit.draws < draws:
            raise KeyboardInterrupt
        first = self.iteration + thin
        self.iteration += draws * thin
        traces = [_extract_trace(fit, monitor) for monitor in monitors]
        for monitor, trace in zip(monitors, traces, strict=True):
            monitor.add_draws(trace, range(first, self.iteration + 1, step))
        return sum(trace.values[:, 0].size for trace in traces)


def _extract_trace(fit: Fit, monitor: Monitor) -> Trace:
    if not monitor.is_pooled:
        return fit.get_trace(monitor.node)
    assert isinstance(fit.run, Run)
    is_penalty = monitor.node == "pD"
    traces = (fit.run.compute_penalties() if is_penalty else fit.log_likelihood().traces).values()
    if not traces:
        raise UsageError("the model has no observed node, so it has no `pD`")
    values = np.concatenate(
        [trace.columns[:, :, trace.defined_indices] for trace in traces], axis=2
    )
    values = (values if is_penalty else -2 * values).mean(axis=0, keepdims=True)
    if monitor.kind == "trace":
        return Trace.from_array(values.sum(axis=2), monitor.node)
    monitor.names = [
        name for trace in traces for name in trace.format_element_names(trace.defined_indices)
    ]
    return Trace.from_array(values, monitor.node)
