"""The result of a run: its draws, and a method for each operation on them."""

from os import PathLike

from jagslite.results.methods.checks import CheckMethods
from jagslite.results.methods.criteria import CriteriaMethods
from jagslite.results.methods.evidence import EvidenceMethods
from jagslite.results.methods.export import ExportMethods
from jagslite.results.methods.nodes import NodeMethods
from jagslite.results.methods.plots import PlotMethods
from jagslite.results.methods.summaries import SummaryMethods


class Fit(
    CheckMethods,
    CriteriaMethods,
    EvidenceMethods,
    ExportMethods,
    NodeMethods,
    PlotMethods,
    SummaryMethods,
):
    """Posterior draws, as `sample`, `resume`, `load` and `Fit.predict` return them.

    A fit is a mapping: `fit["b"]` is an array of shape (chain, draw, *shape). A key may select a
    part with indices from 1 or with category labels, as in "b[2]", "b[1:3,]" or "mu[control]".
    A node that was not monitored is computed on demand, and `in`, `get` and iteration cover only
    the stored draws. An unknown name raises a `UsageError` that is also a `KeyError`. Wherever a
    method takes `names`, it takes one such key or a list of them.

    Attributes
    ----------
    chains, draws : int
        The number of chains, and of draws in each.
    iterations : range
        The iteration of each draw, counting warm-up.
    divergences : tuple of int
        The number of divergent NUTS transitions in each chain.
    sample_statistics : dict of str to ndarray
        Diagnostics of the samplers at each draw, each of shape (chain, draw): "log_density",
        "energy", "diverging", "tree_depth" and "transition_count", the number of transitions in
        each iteration. A value is NaN if no sampler reports it. It is empty for predictions and
        for a fit that keeps only moments.
    labels : dict
        For each variable, the category labels of each dimension, or None.
    moments : dict
        For each node in the argument `moments`, the `mean` and `variance` in each chain.
    """

    def __repr__(self) -> str:
        names = ", ".join([*self.traces, *self.moments])
        chains = f"{self.chains} chain{'s' * (self.chains != 1)}"
        return f"<Fit of {names}: {chains} of {self.draws} draws>"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, data, draws and sampler state to a file, for `load` and `resume`.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced only once the new one is complete.

        Raises
        ------
        UsageError
            If the file cannot be written, or the fit holds only draws.
        """
        self._require_run("saving").save(self, path)
