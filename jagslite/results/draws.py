"""The draws of a run, looked up by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jagslite.errors import UsageError, format_suggestion
from jagslite.results.draw_storage import compute_mean, compute_sd
from jagslite.results.trace import Floats, Indices, Labels, Trace

Names: TypeAlias = str | Iterable[str] | None
"""Monitors or parts of them, such as `"b"` or `["b[2,]", "sigma"]`. None means all."""


class NotMonitoredError(UsageError, KeyError):
    """A fit was asked for a node that it does not hold."""


class Moments(NamedTuple):
    """The mean and sample variance of a node in each chain, both (chain, *shape)."""

    mean: Floats
    variance: Floats

    def compute_pooled_variance(self, draws: int) -> Floats:
        """Return the sample variance of all chains together, each of which has `draws` draws."""
        squared_deviations = (self.mean - self.mean.mean(axis=0)) ** 2
        sum_of_squares = ((draws - 1) * self.variance + draws * squared_deviations).sum(axis=0)
        return np.asarray(sum_of_squares / max(len(self.mean) * draws - 1, 1))


class Element(NamedTuple):
    """One scalar of a trace: its labelled name and its (chain, draw) values."""

    name: str
    values: Floats


class Draws(Mapping[str, Floats]):
    """Maps each monitor to an array (chain, draw, *shape)."""

    def __init__(
        self,
        draws: Mapping[str, Trace],
        *,
        labels: Mapping[str, Labels] | None = None,
        iterations: range | None = None,
        divergences: Sequence[int] | Indices | None = None,
        moments: Mapping[str, tuple[Floats, Floats]] | None = None,
    ) -> None:
        self.traces = dict(draws)
        self.labels = dict(labels or {})
        self.moments = {name: Moments(*pair) for name, pair in (moments or {}).items()}
        shapes = [trace.values.shape[:2] for trace in self.traces.values()]
        shapes += [(len(mean), 0) for mean, _ in self.moments.values()]
        chains, draw_count = shapes[0] if shapes else (0, 0)
        self.chains: int = chains
        self.iterations = range(1, draw_count + 1) if iterations is None else iterations
        self.divergences = (0,) * chains if divergences is None else tuple(map(int, divergences))

    # Mapping compares values, which arrays cannot do.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Floats:
        return self.get_trace(name).values

    def __iter__(self) -> Iterator[str]:
        return iter(self.traces)

    def __len__(self) -> int:
        return len(self.traces)

    @property
    def draws(self) -> int:
        """The number of draws kept in each chain."""
        return len(self.iterations)

    def get_trace(self, name: str) -> Trace:
        """Return the trace of the monitor `name`, or of the part of one that `name` selects."""
        if not isinstance(name, str):
            raise NotMonitoredError(f"a fit is indexed by the name of a node, not by {name!r}")
        if name in self.traces:
            return self.traces[name]
        variable, bracket, subscripts = (part.strip() for part in name.partition("["))
        candidates = {key: trace for key, trace in self.traces.items() if trace.name == variable}
        for key, trace in candidates.items():
            if "".join(key.split()) == "".join(name.split()):
                return trace
            # An empty subscript means an entire dimension, which a partial monitor may lack.
            has_empty_subscript = any(not part.strip() for part in subscripts[:-1].split(","))
            may_be_incomplete = "[" in key and has_empty_subscript
            if bracket and subscripts.endswith("]") and not may_be_incomplete:
                part = trace.select_subset(subscripts[:-1], self.labels.get(variable, ()))
                if part is not None:
                    return part
        raise self._build_lookup_error(name, variable, candidates)

    def _build_lookup_error(
        self, name: str, variable: str, candidates: Mapping[str, Trace]
    ) -> UsageError:
        if candidates:
            covered = " and ".join(map(_format_index_ranges, candidates.values()))
            return NotMonitoredError(f"`{name}` is not within the monitored {covered}")
        if variable in self.moments:
            return NotMonitoredError(
                f"only the running mean and variance of `{variable}` were kept",
                fix=f'Use fit.mean("{variable}") and fit.sd("{variable}"), or monitor it.',
            )
        known_names = [*self.traces, *self.moments]
        name_list = ", ".join(known_names[:20]) + (", ..." if len(known_names) > 20 else "")
        return NotMonitoredError(
            f"`{name}` was not monitored; this fit holds {name_list or 'nothing'}",
            fix=format_suggestion(variable, known_names) or "Add it to `monitor` and sample again.",
        )

    def count_elements(self) -> dict[str, int]:
        """Return the number of defined elements of each monitor, and of each node in `moments`."""
        counts = {name: len(trace.defined_indices) for name, trace in self.traces.items()}
        for name, (mean, _) in self.moments.items():
            counts.setdefault(name, int(np.count_nonzero(~np.isnan(mean).all(axis=0))))
        return counts

    def order_names(self) -> list[str]:
        """Return the names of the monitors and moments, in the order in which to show them."""
        return list(self.count_elements())

    def select_traces(self, names: Names = None) -> dict[str, Trace]:
        """Return the traces of `names`."""
        if names is None:
            return self.traces
        return {name: self.get_trace(name) for name in convert_to_name_list(names)}

    def select_elements(self, names: Names = None, limit: int | None = None) -> list[Element]:
        """Return at most `limit` distinct, defined scalars of `names`."""
        values_by_name: dict[str, Floats] = {}
        for trace in self.select_traces(names).values():
            if limit is not None and len(values_by_name) >= limit:
                break
            positions = trace.defined_indices[:limit]
            names_of_trace = self.format_element_names(trace, positions)
            columns = trace.columns
            if trace.is_on_disk:
                columns, positions = trace.read_elements(positions), np.arange(len(positions))
            for name, position in zip(names_of_trace, positions, strict=True):
                values_by_name.setdefault(name, columns[:, :, position])
        return [Element(*item) for item in values_by_name.items()][:limit]

    def select_columns(self, names: Names = None) -> tuple[list[str], list[tuple[Floats, Indices]]]:
        """Return the names of the distinct, defined scalars of `names`, without reading them.

        The second result holds at least one array (chain, draw, element), with their indices in it.
        """
        headings: dict[str, None] = {}
        sources = []
        for trace in self.select_traces(names).values():
            element_names = self.format_element_names(trace, trace.defined_indices)
            is_new = np.zeros(len(element_names), bool)
            for offset, name in enumerate(element_names):
                is_new[offset], headings[name] = name not in headings, None
            sources.append((trace.columns, trace.defined_indices[is_new]))
        return list(headings), sources or [(np.empty((self.chains, self.draws, 0)), np.arange(0))]

    def format_element_names(self, trace: Trace, positions: Indices) -> list[str]:
        """Return the labelled names of the elements of `trace` at `positions`."""
        return trace.format_element_names(positions, self.labels.get(trace.name, ()))

    def mean(self, name: str) -> Floats:
        """Return the posterior mean of a node, over all chains.

        Parameters
        ----------
        name : str
            A node in `monitor` or a part of one, or a node in `moments`.

        Returns
        -------
        ndarray
            The mean of each element, in the node's shape.

        Raises
        ------
        UsageError
            If the fit does not hold `name`.
        """
        if name in self.moments:
            return np.asarray(self.moments[name].mean.mean(axis=0))
        return compute_mean(self[name])

    def sd(self, name: str) -> Floats:
        """Return the posterior standard deviation of a node, over all chains.

        Parameters
        ----------
        name : str
            A node in `monitor` or a part of one, or a node in `moments`.

        Returns
        -------
        ndarray
            The sample standard deviation of each element, in the node's shape.

        Raises
        ------
        UsageError
            If the fit does not hold `name`.
        """
        if name in self.moments:
            return np.sqrt(self.moments[name].compute_pooled_variance(self.draws))
        return compute_sd(self[name])


def convert_to_name_list(names: str | Iterable[str]) -> list[str]:
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable):
        raise UsageError(f"expected the name of a node or a list of names, not {names!r}")
    return list(names)


def _format_index_ranges(trace: Trace) -> str:
    spans = [f"{axis[0]}:{axis[-1]}" if len(axis) > 1 else f"{axis[0]}" for axis in trace.indices]
    return f"`{trace.name}[{','.join(spans)}]`" if spans else f"scalar `{trace.name}`"
