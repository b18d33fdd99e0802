"""The examples in PyMC, rewritten to suit NUTS. Each adds its nodes to the current model.

The posteriors are those of the .bug files. Predictors are centred, weak effects are non-centred,
discrete states are marginalised and identical terms merged. Predictions and the marginalised states
are not drawn, so PyMC does less work than the other engines.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt

Data: TypeAlias = Mapping[str, Any]


def _add_log_uniform(name: str, low: float = -10, high: float = 10) -> Any:
    return pm.Deterministic(name, pt.exp(pm.Uniform(f"log_{name}", low, high)))


def _add_vague_scale(name: str, start: float = 1) -> Any:
    """Add a standard deviation whose precision is gamma(0.001, 0.001)."""
    return pm.Deterministic(name, pm.Gamma(f"tau_{name}", 0.001, 0.001, initval=start**-2) ** -0.5)


def _add_coefficients(design: Any, prior_sd: float) -> tuple[Any, Any]:
    """Add normal coefficients in QR coordinates, and return them and the linear predictor."""
    q, r = np.linalg.qr(design)
    rotated = pm.Flat("rotated", shape=len(r))
    b = np.linalg.inv(r) @ rotated
    pm.Potential("prior", -0.5 * pt.sum(b**2) / prior_sd**2)
    return b, q @ rotated


def _convert_to_indices(codes: Any) -> Any:
    return codes.astype(int) - 1


def build_road(data: Data) -> None:
    x = data["x"]
    level, slope = pm.Flat("level", initval=data["y"].mean()), pm.Normal("beta1", 0, 1000)
    intercept = pm.Deterministic("beta0", level - slope * x.mean())
    pm.Potential("prior", -0.5 * (intercept / 1000) ** 2)
    pm.Normal("y", level + slope * (x - x.mean()), _add_log_uniform("sigma"), observed=data["y"])


def _add_linear_predictor(x: Any) -> Any:
    """Add a line with flat priors, which equal uniform ones whose bounds have negligible mass."""
    return pm.Flat("level") + pm.Flat("slope") * (x - x.mean())


def build_outliers(data: Data) -> None:
    nu, sigma = _add_log_uniform("nu", -2, 5), _add_log_uniform("sigma")
    pm.StudentT("y", nu=nu, mu=_add_linear_predictor(data["x"]), sigma=sigma, observed=data["y"])


def build_interaction(data: Data) -> None:
    r, f = (data[name] - data[name].mean() for name in ("rain", "fertiliser"))
    b = pm.Normal("b", 0, 1000, shape=4)
    mean = np.column_stack([np.ones_like(r), r, f, r * f]) @ b
    pm.Normal("harvest", mean, _add_log_uniform("sigma"), observed=data["harvest"])


def build_logistic(data: Data) -> None:
    pm.Bernoulli("ill", logit_p=_add_linear_predictor(data["age"]), observed=data["ill"])


def build_ttest1(data: Data) -> None:
    mu = pm.Normal("mu", 0, 1000, shape=2)
    pm.Deterministic("difference", mu[1] - mu[0])
    pm.Normal(
        "y", mu[_convert_to_indices(data["group"])], _add_log_uniform("sigma"), observed=data["y"]
    )


def build_anova(data: Data) -> None:
    center = pm.Normal("centre", 0, 1000, initval=data["y"].mean())
    mu = pm.Normal("mu", center, _add_log_uniform("spread"), shape=int(data["G"]))
    pm.Normal(
        "y", mu[_convert_to_indices(data["group"])], _add_log_uniform("sigma"), observed=data["y"]
    )


def build_ar1(data: Data) -> None:
    y = data["y"]
    level, persistence = pm.Normal("level", 0, 100), pm.Uniform("persistence", -1, 1)
    pm.Normal(
        "y", level + persistence * (y[:-1] - level), _add_log_uniform("sigma"), observed=y[1:]
    )


def build_matches(data: Data) -> None:
    standard = pm.Normal("standard", shape=int(data["teams"]))
    skill = pm.Deterministic("skill", pm.Uniform("spread", 0, 3) * standard)
    advantage = pm.Normal("advantage")
    pm.Deterministic("p_next", pt.sigmoid(advantage + skill[0] - skill[1]))
    log_odds = (
        advantage
        + skill[_convert_to_indices(data["home"])]
        - skill[_convert_to_indices(data["away"])]
    )
    pm.Bernoulli("home_won", logit_p=log_odds, observed=data["home_won"])


def build_growth(data: Data) -> None:
    """Use the centred form, since the data determine each animal's line well."""
    day, weight = data["day"], data["weight"]
    mean_size = pm.Normal("mean_size", 0, 100, initval=weight.mean())
    mean_gain = pm.Normal("mean_gain", 0, 100)
    size = pm.Normal("size", mean_size, _add_vague_scale("sd_size", 10), shape=len(weight))
    gain = pm.Normal("gain", mean_gain, _add_vague_scale("sd_gain"), shape=len(weight))
    pm.Deterministic("birth_weight", mean_size - mean_gain * day.mean())
    mean = size[:, None] + gain[:, None] * (day - day.mean())
    pm.Normal("weight", mean, _add_vague_scale("sigma", 10), observed=weight)


def build_hatching(data: Data) -> None:
    warm, damp = data["warm"], data["damp"]
    b, fixed = _add_coefficients(
        np.column_stack([np.ones_like(warm), warm, damp, warm * damp]), 1000
    )
    pm.Deterministic("b", b)
    tray = _add_vague_scale("sigma") * pm.Normal("standard", shape=len(warm))
    pm.Binomial("hatched", data["eggs"].astype(int), logit_p=fixed + tray, observed=data["hatched"])


def build_failures(data: Data) -> None:
    shape, inverse_scale = pm.Exponential("shape", 1), pm.Gamma("inverse_scale", 0.1, 1, initval=1)
    rate = pm.Gamma("rate", shape, inverse_scale, shape=len(data["hours"]))
    pm.Poisson("failures", rate * data["hours"], observed=data["failures"])


def build_asymptote(data: Data) -> None:
    adult = pm.Normal("adult", 0, 1000, initval=data["metres"].max())
    shortfall = pm.Normal("shortfall", 0, 1000, initval=np.ptp(data["metres"]))
    mean = adult - shortfall * pt.exp(pt.log(pm.Uniform("retention", 0.5, 1)) * data["age"])
    pm.Normal("metres", mean, _add_vague_scale("sigma", 0.3), observed=data["metres"])


def build_attacks(data: Data) -> None:
    """Centre on each patient's log rate, and reduce the counts to their margins."""
    base, treated, counts = np.log(data["baseline"]), data["treated"], data["attacks"]
    design = [np.ones_like(base), base, treated, treated * base, np.log(data["age"])]
    b, fixed = _add_coefficients(np.column_stack(design), 100)
    last = pm.Normal("last", 0, 100, shape=1)
    pm.Deterministic("b", pt.concatenate([b, last]))
    patient_log_rate = pm.Normal("usual", fixed, _add_vague_scale("sigma"), shape=len(base))
    visit = last * data["final"]
    expected = pt.exp(patient_log_rate).sum() * pt.exp(visit).sum()
    pm.Potential(
        "counts", patient_log_rate @ counts.sum(axis=1) + visit @ counts.sum(axis=0) - expected
    )


def build_rasch(data: Data) -> None:
    students, questions = data["correct"].shape
    ability = pm.HalfNormal("spread", 100, initval=1) * pm.Normal("ability", shape=students)
    log_odds = ability[:, None] - pm.Normal("difficulty", 0, 100, shape=questions)
    pm.Bernoulli("correct", logit_p=log_odds, observed=data["correct"])


def build_occupancy(data: Data) -> None:
    def add_log_odds(typical: str, effect: str, covariate: Any) -> Any:
        intercept = pm.Logistic(f"logit_{typical}")  # uniform as a probability
        pm.Deterministic(typical, pt.sigmoid(intercept))
        return intercept + pm.Uniform(effect, -20, 20) * covariate

    heard, visited = np.nan_to_num(data["heard"]), ~np.isnan(data["heard"])
    presence = add_log_odds("typical_presence", "cover_effect", data["cover"])
    detection = add_log_odds("typical_detection", "noise_effect", data["noise"])
    visits = heard * detection - visited * pt.softplus(detection)
    if_present = presence + visits.sum(axis=1)
    either = pt.where(heard.any(axis=1), if_present, pt.softplus(if_present))
    pm.Potential("histories", (either - pt.softplus(presence)).sum())


def build_recapture(data: Data) -> None:
    """Reduce the capture histories to three counts and the number last seen in each year."""
    seen, first = data["seen"], _convert_to_indices(data["ringed"])
    years = seen.shape[1]
    last = years - 1 - seen[:, ::-1].argmax(axis=1)
    survived = (last - first).sum()
    caught = (seen * (np.arange(years) > first[:, None])).sum()
    survival, capture = pm.Uniform("survival"), pm.Uniform("capture")
    # The chance of never being seen again, with k years to go, is a geometric sum.
    missed = survival * (1 - capture)
    unseen = missed ** np.arange(years)
    never_again = unseen + (1 - survival) * (1 - unseen) / (1 - missed)
    pm.Potential(
        "histories",
        survived * pt.log(survival)
        + caught * pt.log(capture)
        + (survived - caught) * pt.log1p(-capture)
        + np.bincount(years - 1 - last, minlength=years) @ pt.log(never_again),
    )


_MODEL_BUILDERS = (
    *(
        build_road,
        build_outliers,
        build_interaction,
        build_logistic,
        build_ttest1,
        build_anova,
        build_ar1,
        build_matches,
    ),
    *(
        build_growth,
        build_hatching,
        build_failures,
        build_asymptote,
        build_attacks,
        build_rasch,
        build_occupancy,
        build_recapture,
    ),
)
PORTS = {port.__name__.removeprefix("build_"): port for port in _MODEL_BUILDERS}
