"""The methods of a fit that evaluate nodes which were not monitored."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Self

from jagslite import data as data_files
from jagslite.results.draws import NotMonitoredError
from jagslite.results.methods.base import FitBase
from jagslite.results.run_protocols.nodes import NodeDeriver
from jagslite.results.trace import Floats, Trace


class NodeMethods(FitBase):
    deriver: NodeDeriver | None = None  # of predictions and prior draws, which have no `run`

    def get_trace(self, name: str) -> Trace:
        """Return the trace of `name`, which is computed from the model if it is not stored."""
        try:
            return super().get_trace(name)
        except NotMonitoredError:
            if self.run is None or not isinstance(name, str):
                raise
            if name.partition("[")[0].strip() in self.traces:  # so the subscripts are invalid
                raise
            return self.run.compute_trace(self, name)

    def __contains__(self, name: Any) -> bool:
        """Return whether the draws of `name` are stored. Like iteration, this computes nothing."""
        try:
            super().get_trace(name)
        except NotMonitoredError:
            return False
        return True

    def get(self, name: str, default: Any = None) -> Any:
        """Return the draws of `name` if they are stored, and otherwise `default`."""
        return self[name] if name in self else default

    def pool_chains(self, name: str) -> Floats:
        """Return the draws of a node from all chains, one chain after another.

        Parameters
        ----------
        name : str
            Any node of the model, or a part of one.

        Returns
        -------
        ndarray
            An array of shape (chain × draw, *shape), as `plt.hist` and `numpy.quantile` expect.

        Raises
        ------
        UsageError
            If the model has no node `name`.
        """
        values = self[name]
        return values.reshape(-1, *values.shape[2:])

    def derive_nodes(self, relations: str, data: Any = None) -> Self:
        """Evaluate new BUGS relations at each draw, without sampling again.

        Parameters
        ----------
        relations : str
            BUGS statements, such as "odds_ratio <- exp(d)". They may have loops, and may read the
            data, any node of the model and earlier derived nodes. A `~` node is drawn from its
            distribution, once for each posterior draw. For predictions and prior draws, the nodes
            that they read must have been monitored.
        data : mapping, DataFrame, path or list of these, optional
            Further constants that `relations` read, such as a grid of covariate values.

        Returns
        -------
        Fit
            A new fit with the draws of this one, followed by those of the new nodes.

        Raises
        ------
        ModelSyntaxError, ModelError
            If `relations` are invalid, or define a name that the fit already has.
        DataError
            If `data` cannot be read, holds text, or has a name that the fit already has.
        UsageError
            If `relations` is not text that defines a node.

        Examples
        --------
        >>> fit = jagslite.sample("model { d ~ dnorm(0, 1); y ~ dnorm(d, 1) }", {"y": 1}, seed=1)
        >>> fit.derive_nodes("odds_ratio <- exp(d)")["odds_ratio"].shape
        (4, 1000)
        """
        deriver = self.deriver or self._require_run("`derive_nodes`")
        dataset = data_files.load(data)
        # A run reads these data again, by when the caller's arrays may differ.
        dataset = replace(dataset, values={name: x.copy() for name, x in dataset.values.items()})
        traces, labels = deriver.derive_traces(self, relations, dataset)
        derived = copy.copy(self)
        derived.run = self.run and self.run.add_derivation(relations, dataset, traces)
        derived.traces, derived.labels = self.traces | traces, self.labels | labels
        return derived
