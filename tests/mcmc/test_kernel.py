"""The kernel interface: composition, serialisable state and per-draw statistics."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.codegen.program import Program, Registers
from jagslite.ir.expr import Expr
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.adaptation.config import DEFAULT_ADAPTATION_CONFIG
from jagslite.mcmc.composite import PeriodicState, build_cycle
from jagslite.mcmc.kernel import KernelContext, KernelState, allocate_scalar
from jagslite.runtime.chain import Chain
from jagslite.runtime.draw_loop import STATISTIC_NAMES, BoundMonitors

_rng = np.random.default_rng(0)
X = _rng.normal(size=(240, 3))
BINARY, COUNTS = _rng.integers(0, 2, 240), _rng.poisson(_rng.uniform(5, 40, (20, 1)), (20, 4))
EFFECTS = """m ~ dnorm(0, 1) sd ~ dunif(0.1, 2) for (i in 1:length(y[,1])) {
  x[i] ~ dnorm(m, 1 / sd^2) for (j in 1:4) { y[i,j] ~ dpois(exp(x[i])) } }"""
FUNNEL = """v ~ dnorm(0, 0.05) for (i in 1:20) { x[i] ~ dgumbel(0, exp(-v)) }
  y ~ dbern(ilogit(sum(x)))"""
LOGISTIC = "for (i in 1:2) { x[i] ~ dlogis(0, 1) y[i] ~ dpois(exp(x[i])) }"


class Example(NamedTuple):
    text: str
    data: dict
    sampler: str  # one that the plan must contain
    samplers: object = "auto"
    is_expensive: bool = False


EXAMPLES = {
    "nuts": Example(EFFECTS, {"y": COUNTS}, "NUTS"),
    "draw fit": Example(LOGISTIC, {"y": [1, 4]}, "NUTS"),
    "gradient fit": Example(LOGISTIC, {"y": [30, 40]}, "NUTS", is_expensive=True),
    "groups": Example(EFFECTS, {"y": COUNTS}, "NUTS", is_expensive=True),
    "groups with another kernel": Example(EFFECTS, {"y": COUNTS}, "NUTS", {"m": "slice"}, True),
    "funnel": Example(FUNNEL, {"y": 1}, "NUTS"),
    "axes": Example(
        "a ~ dnorm(0, 1) b ~ dnorm(a, 9) y ~ dnorm(step(a) + b, 1)",
        {"y": 1},
        "slice on learned axes",
    ),
    "gibbs": Example(EFFECTS, {"y": COUNTS}, "slice", "gibbs"),
    "subsampling": Example(
        """a ~ dnorm(0, 0.1) b ~ dlogis(0, 1)
        for (i in 1:240) { y[i] ~ dbern(ilogit(a + b * X[i,1])) }""",
        {"X": X, "y": BINARY},
        "subsampling",
    ),
    "spike and slab": Example(
        """for (i in 1:240) { y[i] ~ dnorm(inprod(X[i,], g * b), 1) } tau ~ dlnorm(0, 1)
        for (j in 1:3) { g[j] ~ dbern(0.5) b[j] ~ dnorm(0, tau) }""",
        {"X": X, "y": BINARY},
        "spike and slab",
    ),
}


@pytest.fixture
def compile_example(configure_adaptation, monkeypatch):
    """Return a function that gives the `CompiledModel` of one of `EXAMPLES`."""
    start_chain, compiled_models = Chain.from_initial_values, []

    def record_model(compiled, *arguments):
        compiled_models.append(compiled)
        return start_chain(compiled, *arguments)

    def compile_model(name):
        example = EXAMPLES[name]
        if example.is_expensive:
            configure_adaptation(min_expensive_operand_count=0, max_autocorrelation_time=20.0)
        text = f"model {{ {example.text} }}"
        model = jagslite.Model(text, example.data, chains=1, seed=1, samplers=example.samplers)
        assert example.sampler in [row.sampler for row in model.plan]
        return compiled_models[-1]

    monkeypatch.setattr(Chain, "from_initial_values", record_model)
    return compile_model


def start_adapted_chain(compiled, iteration_count=500):
    chain = Chain.from_initial_values(compiled, 7, {})
    chain.run_iterations(iteration_count)
    chain.end_adaptation()
    return chain


def restore_copy(compiled, chain):
    return Chain.from_state(compiled, pickle.loads(pickle.dumps(chain.copy_state())))


def record_draws(compiled, chain, iteration_count, thin=1, completed_count=0, has_statistics=True):
    """Return the values of the first variables of the model, and the statistics by name."""
    dag = compiled.planner_state.dag
    monitor = BoundMonitors(Program(Expr(dag, dag.variables[:2])), chain.context)
    draw_count = (completed_count + iteration_count) // thin - completed_count // thin
    rows, statistics = np.zeros((draw_count, 2)), np.zeros((draw_count, len(STATISTIC_NAMES)))
    outputs = rows, np.zeros((2, 0)), statistics if has_statistics else None
    chain.record_draws(monitor, completed_count, iteration_count, thin, *outputs)
    return rows, dict(zip(STATISTIC_NAMES, statistics.T, strict=True))


def assert_chains_equal(actual, expected):
    expected_arrays = expected.collect_arrays()
    assert actual.context.iteration == expected.context.iteration
    assert list(actual.collect_arrays()) == list(expected_arrays)
    for name, array in actual.collect_arrays().items():
        assert array.tobytes() == expected_arrays[name].tobytes(), name


@pytest.mark.parametrize("name", EXAMPLES)
def test_chain_restored_during_warmup_continues_identically(name, compile_example):
    compiled = compile_example(name)
    window_ends = [0, 12, 25, 50, 100, 200, 400, 800]
    random_points = np.random.default_rng(len(name)).integers(1, 850, 6)
    cut_points = sorted({*window_ends, *np.add(window_ends, 1), *random_points, 850})
    unbroken, restored = (
        Chain.from_initial_values(compiled, 7, {}),
        Chain.from_initial_values(compiled, 7, {}),
    )
    unbroken.run_iterations(850)
    for iteration in cut_points:
        restored.run_iterations(int(iteration) - restored.context.iteration)
        restored = restore_copy(compiled, restored)
        assert restored.is_adapting
    assert_chains_equal(restored, unbroken)
    for chain in (unbroken, restored):
        chain.end_adaptation()
    restored = restore_copy(compiled, restored)
    assert not restored.is_adapting
    expected, actual = (record_draws(compiled, chain, 60) for chain in (unbroken, restored))
    np.testing.assert_equal(actual, expected)
    assert_chains_equal(restored, unbroken)


def test_state_after_adaptation_omits_histories(compile_example):
    compiled = compile_example("draw fit")
    adapting_size = sum(
        array.size for array in Chain.from_initial_values(compiled, 7, {}).copy_state().arrays
    )
    adapted_size = sum(array.size for array in start_adapted_chain(compiled).copy_state().arrays)
    assert adapted_size < 300 < 3000 < adapting_size


@pytest.mark.parametrize("name", ["draw fit", "gradient fit"])
def test_log_density_is_that_of_the_recorded_draw(name, compile_example):
    compiled = compile_example(name)
    x, statistics = record_draws(compiled, start_adapted_chain(compiled), 300)
    terms = stats.logistic.logpdf(x) + stats.poisson.logpmf(EXAMPLES[name].data["y"], np.exp(x))
    assert np.ptp(statistics["log_density"] - terms.sum(axis=1)) < 1e-9
    is_skipped = np.isnan(statistics["tree_depth"])
    assert 0 < is_skipped.mean() < 1  # proposals replace NUTS in most iterations
    assert np.isnan([statistics["energy"][is_skipped], statistics["diverging"][is_skipped]]).all()


def test_grouped_kernel_reports_the_log_density_of_its_block(compile_example):
    compiled = compile_example("groups")
    chain, density = start_adapted_chain(compiled), compiled.planner_state.kernels[-1].density
    registers, skipped_count = Registers(density.program, chain.context), 0
    for _ in range(20):
        statistics = record_draws(compiled, chain, 1)[1]
        registers.inputs[:] = chain.context.state[density.state_indices]
        expected = registers.run(registers.prologue, registers.body)[0]
        assert statistics["log_density"][0] == pytest.approx(expected, abs=1e-9)
        skipped_count += np.isnan(statistics["tree_depth"][0])
    assert skipped_count


def test_kinetic_energy_is_half_chi_squared(compile_example):
    compiled = compile_example("nuts")
    statistics = record_draws(compiled, start_adapted_chain(compiled), 2000)[1]
    kinetic_energy = statistics["energy"] + statistics["log_density"]
    assert stats.kstest(2 * kinetic_energy[::4], stats.chi2(22).cdf).pvalue > 0.001
    assert set(statistics["tree_depth"]) <= set(range(11))
    assert 1.5 < statistics["tree_depth"].mean() < 5


def test_gibbs_plan_has_no_statistics(compile_example):
    compiled = compile_example("gibbs")
    statistics = record_draws(compiled, start_adapted_chain(compiled), 10)[1]
    assert (statistics.pop("transition_count") == 1).all()
    assert np.isnan(list(statistics.values())).all()


def test_divergences_between_kept_draws_are_flagged(compile_example):
    compiled = compile_example("funnel")
    chain = start_adapted_chain(compiled, 100)
    step_size = chain.collect_arrays()["kernel0.nuts.kernel.transition.step_size"]
    while not record_draws(compiled, restore_copy(compiled, chain), 300)[1]["diverging"].sum() > 10:
        step_size *= 1.2
    thinned, silent = restore_copy(compiled, chain), restore_copy(compiled, chain)
    rows, statistics = record_draws(compiled, chain, 300)
    assert 0 < statistics["diverging"].sum() == chain.get_divergence_count() < 300
    expected, actual = statistics["diverging"].reshape(-1, 3).max(axis=1), []
    for completed_count in range(0, 300, 20):  # chunks that end between kept draws
        actual += list(record_draws(compiled, thinned, 20, 3, completed_count)[1]["diverging"])
        thinned = restore_copy(compiled, thinned)
    np.testing.assert_array_equal(actual, expected)
    assert (expected != statistics["diverging"][2::3]).any()
    np.testing.assert_array_equal(
        record_draws(compiled, silent, 300, has_statistics=False)[0], rows
    )


class DigitParameters(NamedTuple):
    number: Floats


@native_function
def append_digit(parameters: DigitParameters, digit: int) -> int:
    parameters.number[0] = 10 * parameters.number[0] + digit
    return 0


def test_composite_kernels_nest_and_name_their_arrays():
    context = KernelContext(ChainContext(np.zeros(1), 0))
    parameters = DigitParameters(allocate_scalar(0.0))
    one, two, three, four = (KernelState([append_digit.bind(parameters, k)]) for k in (1, 2, 3, 4))
    one.parameters = parameters
    pair = PeriodicState(context, build_cycle({"two": two, "three": three}), period=2)
    cycle = build_cycle({"one": one, "pair": pair, "off": PeriodicState(context, four, period=0)})
    for context.chain.iteration in range(1, 5):
        for step in cycle.steps:
            step()
    arrays = {name: array[0] for name, array in cycle.collect_parameters().items()}
    assert arrays == {"one.number": 11231123, "pair.period": 2, "off.period": 0}


def test_adaptation_windows_double():
    ends = {DEFAULT_ADAPTATION_CONFIG.find_window_end(iteration) for iteration in range(801)}
    assert sorted(ends) == [0, 12, 25, 50, 100, 200, 400, 800]
