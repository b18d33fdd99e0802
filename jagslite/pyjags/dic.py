"""The deviance information criterion."""

from dataclasses import dataclass

import numpy as np

from jagslite.errors import UsageError
from jagslite.jit.pointers import Floats
from jagslite.pyjags.model import Model


@dataclass(frozen=True, eq=False)
class DiffDIC:
    """The difference of two `DIC` results. `str()` gives its total and standard error.

    Attributes
    ----------
    delta : ndarray
        The difference in penalised deviance for each observed node.
    """

    delta: Floats

    def __repr__(self) -> str:
        error = np.sqrt(len(self.delta) * self.delta.var())
        return f"Difference: {self.delta.sum():.2f}\nSample standard error: {error:.2f}"


@dataclass(frozen=True, eq=False)
class DIC:
    """The result of `dic_samples`. Subtracting one from another gives a `DiffDIC`.

    Attributes
    ----------
    deviance, penalty : ndarray
        The mean deviance and the penalty of each observed node.
    type : str
        The kind of penalty: "pD".
    """

    deviance: Floats
    penalty: Floats
    type: str = "pD"

    def construct_report(self, digits: int = 2) -> str:
        """Return the mean deviance, the penalty and their sum, each on a line.

        Parameters
        ----------
        digits : int, default 2
            Number of decimals.

        Returns
        -------
        str
        """
        deviance, penalty = self.deviance.sum(), self.penalty.sum()
        total = f"Penalized deviance: {deviance + penalty:.{digits}f}"
        return f"Mean deviance: {deviance:.{digits}f}\npenalty: {penalty:.{digits}f}\n{total}"

    def __repr__(self) -> str:
        return self.construct_report()

    def __sub__(self, other: "DIC") -> DiffDIC:
        if self.deviance.shape != other.deviance.shape:
            raise UsageError("the two models have different numbers of observed nodes")
        return DiffDIC(self.deviance + self.penalty - other.deviance - other.penalty)


def dic_samples(model: Model, n_iter: int, thin: int = 1, type: str = "pD") -> DIC:
    """Sample from `model` and return its deviance information criterion.

    Parameters
    ----------
    model : Model
        A model with at least two chains.
    n_iter : int
        Number of iterations, before thinning.
    thin : int, default 1
        Use every `thin`-th iteration.
    type : {"pD"}, default "pD"
        The kind of penalty.

    Returns
    -------
    DIC
        The mean deviance and the penalty of each observed node.

    Raises
    ------
    JagsError
        If `type` is not "pD", or the model has one chain or no observed node.
    """
    if type != "pD":
        raise UsageError(f"the penalty {type!r} is not supported", fix="A fit has `loo()`.")
    deviance, penalty = model.run_monitors(["deviance", "pD"], n_iter, thin, "mean")
    return DIC(deviance.build_trace().values.ravel(), penalty.build_trace().values.ravel())
