import numpy as np
import pytest

from jagslite import ConvergenceWarning, pyjags

CODE = """model {
  for (i in 1:3) { y[i] ~ dnorm(m, 1) }
  m ~ dnorm(0, 1)
  B[1, 1] <- m
  B[2, 3] ~ dnorm(0, 1)
}"""


def build_model(**options):
    data = {"y": np.ma.masked_invalid([1, np.nan, 2])}
    return pyjags.Model(CODE, data, chains=2, seed=1, progress_bar=False, **options)


def test_shapes_and_masks_match_pyjags():
    model = build_model()
    samples = model.sample(10, thin=3)
    shapes = {name: draws.shape for name, draws in samples.items()}
    assert shapes == {"m": (1, 4, 2), "y": (3, 4, 2), "B": (2, 3, 4, 2)}
    assert samples["B"].mask[..., 0, 0].tolist() == [[False, True, True], [True, True, False]]
    np.testing.assert_array_equal(samples["B"][0, 0], samples["m"][0])
    assert not np.ma.isMaskedArray(samples["y"]) and model.iteration == 1010
    assert model.sample(5, vars=[]) == {} and model.iteration == 1015
    assert model.parameters[1]["y"].mask.tolist() == [True, False, True]
    assert model.data["y"].mask.tolist() == [False, True, False]
    assert model.state[0]["B"][0, 0] == model.parameters[0]["m"][0]


def test_thinning_mean_and_sample_more_match_the_full_trace():
    expected = build_model().sample(20, ["m"])["m"]
    np.testing.assert_array_equal(build_model().sample(20, ["m"], thin=3)["m"], expected[:, ::3])
    np.testing.assert_allclose(
        build_model().sample(20, "m", monitor_type="mean")["m"], expected.mean(axis=1)
    )
    model = build_model()
    np.testing.assert_array_equal(model.sample_more(12, model.sample(8, ["m"]))["m"], expected)


def test_posterior_mean_is_correct_without_adaptation():
    m = build_model(adapt=0).sample(5000, ["m"])["m"]
    assert abs(m.mean() - 1) < 5 * np.sqrt(1 / 3 / m.size)


def test_dic_has_a_term_for_each_observation():
    dic = pyjags.dic_samples(build_model(), 5000)
    np.testing.assert_allclose(
        dic.deviance, np.log(2 * np.pi) + 1 / 3 + np.array([0, 1]), atol=0.07
    )
    np.testing.assert_allclose(dic.penalty, 1 / 3, atol=0.06)


def test_model_error_is_a_jags_error():
    with pytest.raises(pyjags.console.JagsError, match="line 1"):
        pyjags.Model("model { m ~ dgama(1, 1) }")


@pytest.mark.parametrize("adapt", [None, False, 0])
def test_adaptation_can_be_skipped(adapt):
    assert build_model(adapt=adapt).iteration == 0


def test_empty_arrays_are_ignored():
    data = {"y": [], "unused": np.zeros((0, 2))}
    assert pyjags.Model(CODE, data, [{"m": []}, {"m": 1}], chains=2, adapt=0).data == {}


def test_zero_iterations_return_no_samples():
    model = build_model()
    samples = model.sample(3, ["m"])
    assert model.sample(0) == {}
    np.testing.assert_array_equal(model.sample_more(0, samples)["m"], samples["m"])


def test_dic_report_has_requested_decimals():
    dic = pyjags.DIC(np.array([1.0, 2.0]), np.array([0.25, 0.5]))
    assert (
        dic.construct_report(3) == "Mean deviance: 3.000\npenalty: 0.750\nPenalized deviance: 3.750"
    )
    assert str(dic) == dic.construct_report()


def test_iter_sample_accumulates_chunks():
    states = list(build_model().iter_sample(25, 10, thin=2))
    assert [(s.iteration, s.samples["m"].shape[1]) for s in states] == [(10, 5), (20, 10), (25, 13)]
    assert states[-1].ess.keys() == states[-1].rhat.keys() == {"m", "y", "B"}


def test_sample_until_stops_at_first_chunk_that_meets_criterion():
    model, results = build_model(), []
    criterion = pyjags.EffectiveSampleSizeAndRHatCriterion(500, 0.05)
    samples = pyjags.sample_until(
        model, criterion, chunk_size=100, iteration_function=lambda _, met, n: results.append(met)
    )
    assert (
        results[-1] and not any(results[:-1]) and samples["m"].shape[1] == 100 * len(results) > 200
    )
    assert pyjags.sample_until(model, pyjags.RHatDeviationCriterion(0.05), samples) is samples
    with pytest.warns(ConvergenceWarning, match="after 20 iterations"):
        longer = pyjags.sample_until(
            model, pyjags.EffectiveSampleSizeCriterion(1e6), samples, 10, 20
        )
    assert longer["m"].shape[1] == samples["m"].shape[1] + 20


def test_final_iteration_initializes_new_model():
    samples = build_model().sample(5)
    init = pyjags.extract_final_iteration_from_samples_for_initialization(samples, {"m"})
    assert init == [{"m": value} for value in samples["m"][0, -1]]
    assert build_model(init=init).chains == 2


def test_samples_survive_hdf5_round_trip(tmp_path):
    samples = build_model().sample(5)
    pyjags.save_samples_dictionary_to_file(tmp_path / "draws.h5", samples)
    loaded = pyjags.load_samples_dictionary_from_file(tmp_path / "draws.h5")
    assert {k: v.tolist() for k, v in loaded.items()} == {k: v.tolist() for k, v in samples.items()}


def test_arviz_functions_read_pyjags_layout():
    m = np.random.default_rng(0).normal(0, 0.1, (1, 300, 2))
    samples = {"m": m, "l": -0.5 * (np.array([-1.0, 0, 1])[:, None, None] - m) ** 2}
    data = pyjags.from_pyjags(
        samples, log_likelihood={"y": "l"}, warmup_iterations=100, save_warmup=True
    )
    np.testing.assert_array_equal(data["posterior"]["m"], m[0, 100:].T)
    assert data["log_likelihood"]["y"].shape == (2, 200, 3)
    assert data["warmup_posterior"]["m"].shape == (2, 100)
    assert list(pyjags.summary(samples, ["m"]).index) == ["m"]
    assert pyjags.loo(samples, log_likelihood="l", pointwise=True).pareto_k.shape == (3,)
    models = {"worse": samples | {"l": samples["l"] - 1}, "better": samples}
    assert pyjags.compare(models, log_likelihood="l").index[0] == "better"
