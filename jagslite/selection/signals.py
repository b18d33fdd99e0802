"""Credible sets of a mean-field fit: the correlated variables that could be a signal's source.

A mean-field approximation assigns a signal entirely to one of several correlated variables. Here
each signal has a lead variable, and each correlated proxy is substituted for it in turn, with the
coefficients of Z and of all leads integrated out. A proxy's probability is its posterior odds
against having no variable for the signal, divided by one plus the sum of those odds.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jagslite.results.credible_sets import MIN_BAYES_FACTOR, MIN_CORRELATION, CredibleSet
from jagslite.selection.kernels import Floats
from jagslite.selection.problem import CANCELLATION_RATIO, Point, Problem
from jagslite.selection.quadratic import Quadratic


class Signal(NamedTuple):
    """One lead variable and its proxies, the most probable first."""

    variables: NDArray[np.intp]
    logodds: Floats  # of each variable as the lead, against no variable
    strength: float  # at least 0 for a signal that is reported

    def build_credible_set(self, level: float, problem: Problem) -> CredibleSet:
        """Return the smallest set of variables whose probabilities sum to `level`.

        For a weak signal, whose total is lower, they sum to `level` times that total.
        """
        probabilities = np.exp(self.logodds - np.logaddexp.reduce(self.logodds, initial=0))
        total = np.cumsum(probabilities)
        last = np.searchsorted(total, level if total[-1] >= level else level * total[-1])
        # The tolerance keeps identical columns together.
        is_member = probabilities >= probabilities[last] * (1 - 1e-6)
        variables = self.variables[is_member]
        return CredibleSet(
            variables, [problem.names[j] for j in variables], probabilities[is_member]
        )


def find_signals(problem: Problem, point: Point, predictor: Floats, pip: Floats) -> list[Signal]:
    """Return the signals, strongest first, by local search from the variables of high `pip`."""
    prior = np.exp(-np.logaddexp(0, -point.logodds))
    leads = np.flatnonzero((pip >= 0.5) & (pip > prior))
    search = _SignalSearch(
        problem, point, predictor, leads[np.argsort(-pip[leads])][: problem.n // 2]
    )
    search.improve_leads()
    search.add_leads()
    while True:
        signals = search.improve_leads()
        strengths = [signal.strength for signal in signals]
        if min(strengths, default=0) >= 0:
            return sorted(signals, key=lambda signal: -signal.logodds[0])
        del search.leads[int(np.argmin(strengths))]
        search.refit_leads()


class _SignalSearch:
    """A weighted regression on Z and the leads, with the effect of adding each other variable."""

    def __init__(
        self, problem: Problem, point: Point, predictor: Floats, leads: NDArray[np.intp]
    ) -> None:
        self.problem, self.leads = problem, [int(j) for j in leads]
        # An infinite prior makes a variable certain, but normalisation needs finite odds.
        self.prior_logodds = np.minimum(np.full(problem.p, point.logodds), 700)
        self.slab_variance = np.full(problem.p, problem.get_slab_variance(point))
        if problem.family == "binomial":
            # Use the exact Hessian: the bound's weights are larger, and would favour the lead.
            mean = (1 + np.tanh(predictor / 2)) / 2
            d = np.maximum(mean * (1 - mean), 1e-10)
            response = predictor + (problem.y - mean) / d
        else:
            d, response = np.full(problem.n, 1 / point.sigma), problem.y
        moments = problem.compute_moments(d, problem.basis.vectors)
        self.quadratic = Quadratic(problem, point, d, response, moments)
        self.response = self.quadratic.whiten_response()
        self.response_products = self.quadratic.compute_inner_products(self.response[None])[:, 0]
        self.lead_products: dict[int, Floats] = {}
        self.refit_leads()

    def refit_leads(self) -> None:
        """Factorise the regression on the leads, and compute every variable's `score` and `c`."""
        quadratic, leads = self.quadratic, np.array(self.leads, int)
        if new := [j for j in self.leads if j not in self.lead_products]:
            products = quadratic.compute_inner_products(quadratic.whiten_columns(np.array(new)))
            self.lead_products.update(zip(new, products.T, strict=True))
        prior_rows = np.diag(self.slab_variance[leads] ** -0.5)
        Q, R = np.linalg.qr(np.vstack([quadratic.whiten_columns(leads).T, prior_rows]))
        data_Q, prior_Q = np.split(Q, [len(self.response)])
        self.R_inverse = np.linalg.inv(R)
        # The coordinates of the response, and of each column, in the orthonormal basis Q.
        self.response_coordinates = self.response @ data_Q
        products = np.reshape([self.lead_products[j] for j in self.leads], (-1, self.problem.p))
        self.coordinates = products.T @ self.R_inverse
        self.c = quadratic.c - (self.coordinates**2).sum(axis=1)
        self.score = self.response_products - self.coordinates @ self.response_coordinates

        collinear = np.flatnonzero(self.c < np.sqrt(CANCELLATION_RATIO) * quadratic.c)
        columns = quadratic.whiten_columns(collinear)
        self.coordinates[collinear] = coordinates = columns @ data_Q
        residuals = columns - coordinates @ data_Q.T
        self.c[collinear] = (residuals**2).sum(axis=1) + ((coordinates @ prior_Q.T) ** 2).sum(
            axis=1
        )
        self.score[collinear] = residuals @ self.response

    def evaluate_signal(self, lead_index: int) -> Signal:
        """Remove lead number `lead_index` by a rank-one update, and evaluate its proxies."""
        lead, lead_sd = self.leads[lead_index], np.linalg.norm(self.R_inverse[lead_index])
        direction = self.R_inverse[lead_index] / lead_sd  # orthogonal to all the other leads
        component = self.coordinates @ direction
        response_component = self.response_coordinates @ direction
        c = self.c + component**2
        is_proxy = ((component / lead_sd) ** 2 >= MIN_CORRELATION**2 * c * c[lead]) & (c > 0)
        is_proxy[self.leads], is_proxy[lead] = False, True
        variables = np.flatnonzero(is_proxy)
        score = self.score[variables] + component[variables] * response_component
        log_factor = compute_log_bayes_factor(score, c[variables], self.slab_variance[variables])
        if self.problem.family == "binomial":
            # A large effect is far from zero, where the quadratic understates the evidence.
            without_lead = self.response_coordinates - direction * response_component
            log_factor += self._compute_approximation_error(self.response_coordinates)
            log_factor -= self._compute_approximation_error(without_lead)
        logodds = self.prior_logodds[variables] + log_factor
        strength = min(np.logaddexp.reduce(logodds), log_factor.max() - np.log(MIN_BAYES_FACTOR))
        order = np.argsort(-logodds, kind="stable")
        return Signal(variables[order], logodds[order], strength)

    def _compute_approximation_error(self, coordinates: Floats) -> float:
        """Return the logistic log likelihood minus its quadratic approximation, plus a constant."""
        problem, beta = self.problem, np.zeros(self.problem.p)
        beta[self.leads] = self.R_inverse @ coordinates
        X_beta = problem.multiply_columns(beta)
        fit = self.quadratic.fit_covariates(beta, X_beta)
        t = problem.offset + fit.basis_mean @ problem.basis.vectors + X_beta
        exact = problem.y @ t - np.logaddexp(0, t).sum()
        return float(exact + self.quadratic.d @ fit.residual**2 / 2)

    def improve_leads(self) -> list[Signal]:
        """Swap leads for more probable proxies until none remains, and return the signals."""
        while True:
            signals, swapped = [], False
            for lead_index, lead in enumerate(self.leads):
                signals.append(signal := self.evaluate_signal(lead_index))
                if signal.logodds[0] > signal.logodds[signal.variables == lead][0] + 1e-3:
                    self.leads[lead_index], swapped = int(signal.variables[0]), True
                    self.refit_leads()
            if not swapped:
                return signals

    def add_leads(self) -> None:
        """Add leads for signals that the approximation divided among many variables."""
        while len(self.leads) < min(self.problem.p, self.problem.n // 2):
            logodds = self.prior_logodds + compute_log_bayes_factor(
                self.score, self.c, self.slab_variance
            )
            logodds[self.leads] = -np.inf
            if logodds.max() == -np.inf:
                return
            self.leads.append(int(logodds.argmax()))
            self.refit_leads()
            if self.evaluate_signal(len(self.leads) - 1).strength < 0:
                self.leads.pop()
                self.refit_leads()
                return


def compute_log_bayes_factor(score: Floats, c: Floats, slab_variance: float | Floats) -> Floats:
    """Return the log Bayes factor for including a coefficient of prior variance `slab_variance`.

    `score` and `c` are the first and the negated second derivative of its log likelihood at zero.
    """
    return (score**2 * slab_variance / (1 + slab_variance * c) - np.log1p(slab_variance * c)) / 2
