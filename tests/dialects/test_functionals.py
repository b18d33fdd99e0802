"""`ode.solution`, `ode.block`, `integral` and `solution`, against closed forms and SciPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import integrate, optimize, special

import jagslite
from jagslite.codegen.program import Program, Registers
from jagslite.data import load
from jagslite.dialects.detection import read_model
from jagslite.ir.expr import Expr
from jagslite.jit.random_streams import ChainContext
from jagslite.language import parse_text
from jagslite.library import ode_steps
from tests.reference_posterior import (
    assert_posterior_matches,
    compute_normal_log_density,
    define_case,
)


class ModelFunction:
    """The array `out` of a model, as a function of its parameters `p`."""

    def __init__(self, text, parameter_count, **data):
        text = f"model {{ {text} for (j in 1:{parameter_count}) {{ p[j] ~ dnorm(0, 1) }} }}"
        graph = read_model(parse_text(text), load(data), "auto", 0).graph
        self._out, self._inputs = Expr(graph.dag, graph.arrays["out"].refs), graph.arrays["p"].refs
        self._weights = np.random.default_rng(0).uniform(0.5, 1.5, self._out.shape)

    def _run_program(self, outputs, p, gradient):
        context = ChainContext(np.zeros(len(outputs.dag.variables)), 0)
        registers = Registers(Program(outputs, self._inputs, gradient), context)
        registers.inputs[:] = p
        registers.run(registers.prologue, registers.differentiate)
        return registers

    def compute_values(self, p):
        return self._run_program(self._out, p, False).outputs.reshape(self._out.shape)

    def assert_matches(self, reference, p, rtol=2e-5):
        """Compare the values with `reference(p)`, and the gradient with its central differences."""
        p = np.array(p, float)
        expected = np.reshape(reference(p), self._out.shape)
        np.testing.assert_allclose(self.compute_values(p), expected, rtol=rtol, atol=1e-13)
        differences = [
            np.ravel(reference(p * (1 + step)) - reference(p * (1 - step))) / 2e-5
            for step in 1e-5 * np.eye(len(p))
        ]
        total = (self._out * self._weights).reshape(-1).sum()
        gradient = self._run_program(total, p, True).gradient * p
        expected = differences @ self._weights.ravel()
        np.testing.assert_allclose(gradient, expected, rtol=1e-3, atol=1e-6 * abs(expected).max())


def solve_with_scipy(derivative, start, times):
    options = {"tfirst": True, "rtol": 1e-12, "atol": 1e-18, "mxstep": 100_000}
    return integrate.odeint(derivative, start, [0, *times], **options)[1:]


@pytest.mark.parametrize(("method", "order"), [(ode_steps.EXPLICIT, 5), (ode_steps.IMPLICIT, 4)])
def test_tableaus_satisfy_order_conditions(method, order):
    a, c = ode_steps.A[method], ode_steps.C[method]
    b = a[ode_steps.count_stages(method) - 1]
    trees = {1: [(c**0, 1)], 2: [(c, 2)], 3: [(c**2, 3), (a @ c, 6)], 5: [(c**4, 5)]}
    trees[4] = [(c**3, 4), (c * (a @ c), 8), (a @ c**2, 12), (a @ a @ c, 24)]
    for weights, max_order in ((b, order), (b - ode_steps.E[method], order - 1)):
        for tree_order in range(1, max_order + 1):
            for vector, density in trees[tree_order]:
                assert weights @ vector == pytest.approx(1 / density, abs=1e-13)


def test_predator_prey_matches_scipy():
    times = np.linspace(0.5, 10, 20)
    function = ModelFunction(
        """out <- ode.solution(p[5:6], times[], D(C[], t), 0, 1.0E-8)
        D(C[1], t) <- C[1] * (p[1] - p[2] * C[2])
        D(C[2], t) <- -C[2] * (p[3] - p[4] * C[1])""",
        6,
        times=times,
    )

    def compute_reference(p):
        def derivative(t, y):
            return y[0] * (p[0] - p[1] * y[1]), -y[1] * (p[2] - p[3] * y[0])

        return solve_with_scipy(derivative, p[4:], times)

    for p in np.random.default_rng(1).uniform(0.3, 2, (3, 6)):
        function.assert_matches(compute_reference, p)


def test_stiff_robertson_reaction_matches_scipy():
    times = 10.0 ** np.arange(-2, 7)  # an explicit method would need about 10¹⁰ steps
    function = ModelFunction(
        """out <- ode.solution(c(1, 0, 0), times[], D(y[1:3], t), 0, 1.0E-7)
        D(y[1], t) <- -p[1] * y[1] + p[2] * y[2] * y[3]
        D(y[2], t) <- p[1] * y[1] - p[2] * y[2] * y[3] - formation
        D(y[3], t) <- formation
        formation <- p[3] * pow(y[2], 2)""",
        3,
        times=times,
    )

    def compute_reference(p):
        def derivative(t, y):
            first, third = -p[0] * y[0] + p[1] * y[1] * y[2], p[2] * y[1] ** 2
            return first, -first - third, third

        return solve_with_scipy(derivative, [1, 0, 0], times)

    function.assert_matches(compute_reference, [0.04, 1e4, 3e7])


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_error_is_relative_in_any_unit_and_times_may_be_unsorted(unit):
    times = np.array([3, 0, 12, 3, 1.0])
    function = ModelFunction(
        """amount <- ode.solution(unit, times[], D(C, t), 0, 0.01)
        D(C, t) <- -p[1] * C
        out <- log(amount / unit) - 1""",
        1,
        times=times,
        unit=unit,
    )
    function.assert_matches(lambda p: -p[0] * times - 1, [1.1])


def test_random_origin_and_times_with_forcing():
    function = ModelFunction(
        """out <- ode.solution(p[1], p[2:3], D(C, t), p[4], 1.0E-8)
        D(C, t) <- cos(p[5] * t) * C""",
        5,
    )
    function.assert_matches(
        lambda p: p[0] * np.exp((np.sin(p[4] * p[1:3]) - np.sin(p[4] * p[3])) / p[4]),
        [2, 1.5, 4, 0.3, 0.8],
    )
    assert np.isnan(function.compute_values([2, 0.1, 4, 0.3, 0.8])).tolist() == [True, False]


def test_short_pulse_is_not_missed():
    function = ModelFunction(
        """out <- ode.solution(0, 100, D(C, t), 0, 1.0E-8)
        D(C, t) <- p[1] * step(t - 40) * step(40.01 - t) - 0.01 * C""",
        1,
    )
    function.assert_matches(lambda p: 100 * p[0] * np.expm1(1e-4) * np.exp(-0.6), [3])


def test_blocks_apply_increments_and_pieces_for_each_individual():
    times, doses = np.array([1, 2, 2.5, 3.2, 6]), np.array([5.0, 8.0])
    function = ModelFunction(
        """for (i in 1:2) {
          amounts[i, 1:5, 1:2] <- ode.block(inits[i, , ], times[], D(A[i, 1:2], t[i]), o[], 1.0E-8)
          D(A[i, 1], t[i]) <- piecewise(rates[]) - p[i] * A[i, 1]
          D(A[i, 2], t[i]) <- 0
          inits[i, 1, 1:2] <- c(dose[i], p[4])
          inits[i, 2, 1:2] <- c(A[i, 2], -A[i, 2])
        }
        o <- c(0, 2, 3, 3 + p[3])
        rates <- c(0, 0, 4 / p[3], 0)
        out <- amounts[, , 1]""",
        4,
        times=times,
        dose=doses,
    )

    def compute_reference(p):
        k, infused_time = p[:2, None], np.clip(times - 3, 0, p[2])
        infusion = 4 / p[2] / k * np.expm1(k * infused_time) * np.exp(-k * (times - 3))
        second_dose = p[3] * (times >= 2) * np.exp(-k * (times - 2))
        return doses[:, None] * np.exp(-k * times) + second_dose + infusion

    function.assert_matches(compute_reference, [0.3, 0.7, 1.4, 2.0])


def test_right_side_with_a_recurrence_and_a_matrix():
    times = np.array([0.5, 2])
    function = ModelFunction(
        """out <- ode.solution(c(1, 2, 3), times[], D(C[1:3], t), 0, 1.0E-8)
        total[1] <- C[1]
        for (k in 2:3) { total[k] <- total[k - 1] + C[k] }
        flow <- inverse(M * p[1]) %*% total
        for (k in 1:3) { D(C[k], t) <- -flow[k] }""",
        1,
        times=times,
        M=np.eye(3) + 0.2,
    )
    matrix = np.linalg.solve(np.eye(3) + 0.2, np.tri(3))
    function.assert_matches(
        lambda p: solve_with_scipy(lambda t, y: -matrix @ y / p[0], [1, 2, 3], times), [1.7]
    )


@pytest.mark.parametrize("derivative", ["p[1] * C * C", "-p[1] * (2 * step(C) - 1)", "sqrt(1 - t)"])
def test_failure_gives_nan_from_then_on(derivative):
    text = f"out <- ode.solution(p[1], c(0.5, 2, 3), D(C, t), 0, 1.0E-6) D(C, t) <- {derivative}"
    assert np.isnan(ModelFunction(text, 1).compute_values([1])).tolist() == [False, True, True]


@pytest.mark.parametrize("shape", [0.3, 2.5, 40.0])
def test_integral_matches_incomplete_gamma_function(shape):
    function = ModelFunction(
        """F(x) <- pow(x, p[1] - 1) * exp(-x - loggam(p[1]))
        out[1] <- integral(F(x), 0, p[2], 1.0E-6)
        out[2] <- integral(F(x), p[2], p[3], 1.0E-6)
        out[3] <- integral(F(x), 0, 1000, 1.0E-6)""",
        3,
    )

    def compute_reference(p):
        first, second = special.gammainc(p[0], p[1:])
        return np.array([first, second - first, 1])

    function.assert_matches(compute_reference, [shape, 1.2 * shape, 0.5 * shape], rtol=1e-6)


def test_root_of_an_integral_matches_scipy():
    function = ModelFunction(
        """F(x) <- exp(-p[1] * x * x)
        G(u) <- integral(F(x), 0, u, 1.0E-9) - p[2]
        out <- solution(G(u), 0, 5, 1.0E-9)""",
        2,
    )

    def compute_reference(p):
        scale = np.sqrt(p[0])
        return optimize.brentq(
            lambda u: np.sqrt(np.pi) / 2 / scale * special.erf(scale * u) - p[1], 0, 5, xtol=1e-14
        )

    function.assert_matches(compute_reference, [0.7, 0.6], rtol=1e-7)
    assert np.isnan(function.compute_values([0.7, 2.0]))


DECAY_TEXT = """amount[1:3] <- ode.solution(start, times[], D(C, t), 0, 1.0E-6)
D(C, t) <- -k * C * C
for (i in 1:3) { y[i] ~ dnorm(amount[i], 100) }
k ~ dnorm(0.5, 4) start ~ dunif(0, 3)"""
DECAY_DATA = {"y": [0.9, 0.55, 0.4], "times": [1, 2, 3]}


@define_case(DECAY_TEXT, {"k": "NUTS"}, draws=1500, **DECAY_DATA)
def decay_with_blowup(rng):
    k, start = rng.normal(0.5, 0.5, 200_000), rng.uniform(0, 3, 200_000)
    reciprocals = 1 / start[:, None] + k[:, None] * np.array(DECAY_DATA["times"])
    log_weights = compute_normal_log_density(DECAY_DATA["y"], 1 / reciprocals, 100.0)
    return np.where(reciprocals[:, -1] > 0, log_weights, -np.inf), {"k": k, "start": start}


def test_posterior_matches_importance_sampling():
    assert_posterior_matches(decay_with_blowup)


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_threads_executors_and_saved_fits_give_the_same_draws(tmp_path):
    def sample_decay(**options):
        options |= {"chains": 2, "warmup": 40, "draws": 20, "seed": 1}
        monitor = ["k", "amount"]
        return jagslite.sample(f"model {{ {DECAY_TEXT} }}", DECAY_DATA, monitor=monitor, **options)

    fit = sample_decay(cores=1)
    fit.save(tmp_path / "fit.npz")
    with ThreadPoolExecutor(2) as executor:
        others = sample_decay(cores=2), sample_decay(executor=executor)
    for other in (*others, jagslite.load(tmp_path / "fit.npz")):
        np.testing.assert_array_equal(other["amount"], fit["amount"])


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_prediction_solves_for_new_times_and_doses():
    text = """model {
      amount[1:N] <- ode.block(dose[], times[1:N], D(C, t), origins[], 1.0E-6)
      D(C, t) <- piecewise(rate[]) - k * C
      for (i in 1:N) { y[i] ~ dnorm(amount[i], 100) }
      k ~ dunif(0.1, 1)
    }"""
    data = {"N": 3, "dose": [1, 0], "origins": [0, 9], "rate": [0, 0]} | DECAY_DATA
    fit = jagslite.sample(text, data, chains=1, warmup=20, draws=5, seed=1)
    new_data = {"N": 2, "times": [0.5, 4], "dose": [2, 3], "origins": [0, 1], "rate": [0, 5]}
    k = fit["k"].ravel()
    later = 2 * np.exp(-4 * k) + 3 * np.exp(-3 * k) - 5 / k * np.expm1(-3 * k)
    predicted = fit.predict(new_data, monitor=["amount"])["amount"][0]
    np.testing.assert_allclose(predicted.T, [2 * np.exp(-0.5 * k), later], rtol=1e-5)


def test_moving_discontinuity_is_not_given_to_nuts():
    text = DECAY_TEXT.replace("-k * C * C", "-k * C * step(t - start)")
    assert jagslite.Model(f"model {{ {text} }}", DECAY_DATA, chains=1).plan["k"] != "NUTS"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a <- ode.solution(1, 2, D(C, t), 0, 0.1) D(C, t) <- C * C", "infinite or undefined"),
        ("a <- ode.solution(1, 2, D(C, t), 3, 0.1) D(C, t) <- C", "precedes the origin"),
        ("a <- ode.solution(1, 2, D(C, t), 0, 0) D(C, t) <- C", "tolerance"),
        ("a <- ode.solution(c(1, 2), 2, D(C, t), 0, 1) D(C, t) <- C", "2 initial values"),
        ("a <- ode.solution(1, 2, D(C, t), 0) D(C, t) <- C", "is written"),
        ("a <- ode.solution(1, 2, D(C, t), 0, 1)", "is not defined"),
        ("a <- ode.solution(1, 2, D(C, t), 0, 1) D(C, t) <- C t <- 1", "cannot also be defined"),
        ("a <- ode.solution(1, 2, D(C, t), 0, 1) D(C, t) <- C b ~ dnorm(C, 1)", "only inside"),
        ("a <- ode.block(1, 2, D(C, t), 0:1, 1) D(C, t) <- piecewise(1:3)", "is given 3 values"),
        ("a <- ode.block(1, 2, D(C, t), c(1, 0), 1) D(C, t) <- C", "must not decrease"),
        ("for (i in 1:2) { a[i] <- integral(F(x), 0, 1, 1) F(x) <- i }", "Index `x` by `i`"),
        ("a <- integral(F(x), 0, 1, 0.1) F(x) <- 1 / x", "does not converge"),
        ("a <- solution(F(x), 1, 2, 0.1) F(x) <- x", "does not pass through 0"),
        ("a <- solution(F(x), 1, 2, 0.1) F(x) <- tan(x)", "does not pass through 0"),
    ],
)
def test_error_names_the_cause_and_the_line(text, message):
    with pytest.raises(jagslite.ModelError, match=message) as raised:
        jagslite.Model(f"model {{ {text} }}")
    assert raised.value.position.line == 1
