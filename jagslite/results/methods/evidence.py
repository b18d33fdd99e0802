"""The methods of a fit that measure the evidence for its model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jagslite.results.methods.base import FitBase

if TYPE_CHECKING:
    from jagslite.results.evidence import BayesFactor, MarginalLikelihood

DEFAULT_MCSE = 0.01


class EvidenceMethods(FitBase):
    def estimate_marginal_likelihood(
        self, *, mcse: float = DEFAULT_MCSE, method: str = "auto"
    ) -> MarginalLikelihood:
        """Estimate the probability of the data under the model, averaged over the prior.

        Discrete and conjugate nodes are summed or integrated out exactly where possible. All the
        labellings of a mixture count, whichever the chains visited. Further draws are made as
        needed, so the result does not depend on what was monitored beyond its Monte Carlo error.

        Parameters
        ----------
        mcse : float, default 0.01
            The Monte Carlo standard error to aim for. Halving it takes four times as long.
        method : {"auto", "bridge", "stepping_stone"}, default "auto"
            By default, bridge sampling, or stepping-stone sampling where that is unreliable.

        Returns
        -------
        MarginalLikelihood
            The natural logarithm `log_value`, its standard error `mcse`, and the `method` used.

        Raises
        ------
        ModelError
            If a prior is improper, or the model has a `cut`.
        LimitError
            If no estimator gives a finite result.
        UsageError
            If an argument is invalid, or the fit holds only draws.

        Warns
        -----
        ConvergenceWarning
            If the limit on the work leaves an error above both `mcse` and 0.05.

        Examples
        --------
        >>> fit = jagslite.sample("model { p ~ dunif(0, 1); y ~ dbin(p, 9) }", {"y": 4}, seed=1)
        >>> round(fit.estimate_marginal_likelihood().log_value, 4)  # log(1/10)
        -2.3026
        """
        from jagslite.results.evidence import estimate_marginal_likelihood

        return estimate_marginal_likelihood(
            self._require_run("the marginal likelihood"), method, mcse
        )

    def estimate_savage_dickey_ratio(
        self, name: str, value: Any = 0.0, *, mcse: float = DEFAULT_MCSE
    ) -> BayesFactor:
        """Estimate the Bayes factor for the point null `name` = `value` against this model.

        It is the posterior density of the node at `value`, divided by its prior density there. It
        is computed by conditioning the model on the null, and not by smoothing the draws, so it is
        as accurate far in a tail.

        Parameters
        ----------
        name : str
            A `~` node or a linear function of such nodes, such as "b[2]" or "difference". For an
            array, the null fixes all the elements.
        value : float or array-like, default 0
            The value under the null.
        mcse : float, default 0.01
            The Monte Carlo standard error of the logarithm to aim for.

        Returns
        -------
        BayesFactor
            A `value` above 1 favours the null.

        Raises
        ------
        ModelError
            If the prior of `name` is improper, or the model has a `cut`.
        UsageError
            If the model cannot be conditioned on the null, or the fit holds only draws.
        """
        from jagslite.results.evidence import estimate_savage_dickey_ratio

        run = self._require_run("the Savage-Dickey ratio")
        return estimate_savage_dickey_ratio(run, name, value, mcse)
