"""Simulate the data of every example: `python models/simulate.py` rewrites each data.R."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.integrate import odeint
from scipy.spatial import Delaunay
from scipy.special import expit

from jagslite.data import write_dump
from jagslite.output_files import write_atomically

Data = dict[str, Any]

HEADING = "# Simulated data, not real measurements. Made by models/simulate.py.\n"


def simulate_road(rng: Generator) -> Data:
    age = np.sort(rng.integers(18, 83, 30))
    return {"N": 30, "x": age, "y": rng.normal(575 - 3 * age, 50).round(-1)}


def simulate_outliers(rng: Generator) -> Data:
    x = np.sort(rng.uniform(0, 20, 40)).round(1)
    y = rng.normal(4 + 1.5 * x, 2)
    y[[5, 31, 37]] += (25, -30, -22)
    return {"N": 40, "x": x, "y": y.round(1)}


def simulate_interaction(rng: Generator) -> Data:
    rain, fertiliser = rng.integers(20, 90, 36), rng.integers(0, 12, 36)
    mean = 150 + 1.2 * rain + 2 * fertiliser + 0.25 * rain * fertiliser
    return {
        "N": 36,
        "rain": rain,
        "fertiliser": fertiliser,
        "harvest": rng.normal(mean, 15).round(),
    }


def simulate_logistic(rng: Generator) -> Data:
    age = rng.integers(20, 70, 100)
    return {"N": 100, "age": age, "ill": rng.binomial(1, expit(0.1 * (age - 48)))}


def simulate_two_groups(rng: Generator) -> Data:
    group = np.repeat([1, 2], [8, 7])
    return {"N": 15, "group": group, "y": rng.normal(np.where(group == 1, 40, 46), 6).round(1)}


def simulate_anova(rng: Generator) -> Data:
    group = np.repeat(np.arange(5), 10)
    y = rng.normal(np.array([74, 79, 81, 84, 90])[group], 4)
    return {"N": 50, "G": 5, "group": group + 1, "y": y.round()}


def simulate_change_point(rng: Generator) -> Data:
    year = np.arange(1901, 2011)
    return {"N": 110, "year": year, "accidents": rng.poisson(np.where(year < 1945, 3.2, 1))}


def simulate_ar1(rng: Generator) -> Data:
    y = np.full(200, 20.0)
    for t in range(1, 200):
        y[t] = rng.normal(20 + 0.7 * (y[t - 1] - 20), 1.5)
    return {"N": 200, "y": y.round(2)}


def simulate_matches(rng: Generator) -> Data:
    home, away = np.nonzero(~np.eye(14, dtype=bool))
    skill = rng.normal(0, 0.9, 14)
    won = rng.binomial(1, expit(0.3 + skill[home] - skill[away]))
    return {"N": len(won), "teams": 14, "home": home + 1, "away": away + 1, "home_won": won}


def simulate_selection(rng: Generator) -> Data:
    """Simulate a logistic regression in which only columns 3, 8 and 15 have effects."""
    x = rng.normal(size=(200, 20)).round(2)
    y = rng.binomial(1, expit(x[:, [2, 7, 14]] @ (1.2, -1, 0.8) - 0.3))
    return {"N": 200, "P": 20, "X": x, "y": y}


def simulate_growth(rng: Generator) -> Data:
    day = np.arange(10, 60, 10)
    lines = rng.normal(180, 12, (30, 1)) + rng.normal(4, 0.4, (30, 1)) * (day - day.mean())
    return {"animals": 30, "day": day, "weight": rng.normal(lines, 5).round()}


def simulate_hatching(rng: Generator) -> Data:
    warm, damp = np.repeat([0, 1], 12), np.tile([0, 1], 12)
    eggs = rng.integers(8, 80, 24)
    log_odds = rng.normal(-0.4 + 0.3 * warm + 1.1 * damp - 0.7 * warm * damp, 0.35)
    hatched = rng.binomial(eggs, expit(log_odds))
    return {"trays": 24, "warm": warm, "damp": damp, "eggs": eggs, "hatched": hatched}


def simulate_failures(rng: Generator) -> Data:
    hours = rng.lognormal(2.5, 1.2, 12).round(1)
    return {"machines": 12, "hours": hours, "failures": rng.poisson(rng.gamma(0.8, 1, 12) * hours)}


def simulate_asymptote(rng: Generator) -> Data:
    age = np.sort(rng.gamma(1.6, 7, 30)).round(1)
    return {"N": 30, "age": age, "metres": rng.normal(3.2 - 1.4 * 0.85**age, 0.12).round(2)}


def simulate_attacks(rng: Generator) -> Data:
    baseline, age = rng.lognormal(1.7, 0.7, 60).round(1), rng.integers(18, 45, 60)
    treated, final = np.repeat([0, 1], 30), np.array([0, 0, 0, 1])
    log_rate = rng.normal(0.9 * np.log(baseline) - 0.4 * treated + 0.4 * np.log(age) - 1.2, 0.5)
    counts = rng.poisson(np.exp(log_rate[:, None] - 0.15 * final))
    covariates = {"baseline": baseline, "age": age, "treated": treated, "final": final}
    return {"patients": 60, **covariates, "attacks": counts}


def simulate_rasch(rng: Generator) -> Data:
    log_odds = rng.normal(0, 0.9, (600, 1)) - np.linspace(-2, 0.5, 6)
    return {"students": 600, "questions": 6, "correct": rng.binomial(1, expit(log_odds))}


def simulate_occupancy(rng: Generator) -> Data:
    cover, noise = rng.uniform(-1, 1, 120).round(2), rng.uniform(-1, 1, (120, 3)).round(2)
    present = rng.binomial(1, expit(0.2 + 2 * cover))
    heard = rng.binomial(1, present[:, None] * expit(-0.2 - 1.5 * noise))
    return {"sites": 120, "visits": 3, "cover": cover, "noise": noise, "heard": heard}


def simulate_recapture(rng: Generator) -> Data:
    ringed = np.repeat(np.arange(1, 8), 30)
    years_since = np.arange(1, 9) - ringed[:, None]
    alive = (years_since > 0) & (years_since < rng.geometric(1 - 0.7, (210, 1)))
    seen = (years_since == 0) | (alive & (rng.random(alive.shape) < 0.45))
    return {"birds": 210, "years": 8, "ringed": ringed, "seen": seen.astype(int)}


def simulate_disease_map(rng: Generator) -> Data:
    area_count = 80
    offsets, adj = Delaunay(rng.random((area_count, 2))).vertex_neighbor_vertices
    num = np.diff(offsets)
    precision = np.diag(num)
    precision[np.repeat(np.arange(area_count), num), adj] = -1
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    root = (eigenvectors[:, 1:] / np.sqrt(eigenvalues[1:])) @ eigenvectors[:, 1:].T
    spatial, local = root @ rng.normal(0, 0.6, area_count), rng.normal(0, 0.15, area_count)
    deprivation = rng.normal(size=area_count).round(2)
    expected = rng.gamma(4, 10, area_count).round(1)
    return {
        "N": area_count,
        "cases": rng.poisson(expected * np.exp(0.2 * deprivation + spatial + local)),
        "expected": expected,
        "deprivation": deprivation,
        "num": num,
        "adj": adj + 1,
    }


def simulate_network_meta_analysis(rng: Generator) -> Data:
    d, arms = np.array([0, -0.3, -0.5, -0.8, -0.9]), np.repeat([2, 3, 4], [18, 5, 1])
    treatment, size, events = np.full((3, len(arms), arms.max()), np.nan)
    for i, arm_count in enumerate(arms):
        indices = np.sort(rng.choice(5, arm_count, replace=False, p=[0.4, 0.2, 0.15, 0.15, 0.1]))
        patient_counts = rng.integers(40, 200) + rng.integers(0, 10, arm_count)
        log_odds = rng.normal(-0.3, 0.5) + rng.normal(d[indices], 0.3 / np.sqrt(2))
        treatment[i, :arm_count], size[i, :arm_count] = indices + 1, patient_counts
        events[i, :arm_count] = rng.binomial(patient_counts, expit(log_odds))
    return {
        "N": len(arms),
        "K": len(d),
        "arms": arms,
        "treatment": treatment,
        "size": size,
        "events": events,
    }


def simulate_absorption(rng: Generator) -> Data:
    hour = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24])
    amounts = odeint(
        lambda a, _: [-1.2 * a[0], 1.2 * a[0] - 45 * a[1] / (4 * 35 + a[1])], [500, 0], [0, *hour]
    )
    concentration = rng.lognormal(np.log(amounts[1:, 1] / 35), 0.08)
    return {"N": len(hour), "dose": 500, "hour": hour, "concentration": concentration.round(2)}


_NAMED_SIMULATORS = (
    simulate_road,
    simulate_outliers,
    simulate_interaction,
    simulate_logistic,
    simulate_anova,
    simulate_change_point,
    simulate_ar1,
    simulate_matches,
    simulate_selection,
    simulate_growth,
    simulate_hatching,
    simulate_failures,
    simulate_asymptote,
    simulate_attacks,
    simulate_rasch,
    simulate_occupancy,
    simulate_recapture,
    simulate_disease_map,
    simulate_network_meta_analysis,
    simulate_absorption,
)


def get_example_name(simulate: Callable[[Generator], Data]) -> str:
    return simulate.__name__.removeprefix("simulate_")


SIMULATORS = {
    get_example_name(simulate): simulate for simulate in _NAMED_SIMULATORS
} | dict.fromkeys(("ttest1", "ttest2", "ttest3"), simulate_two_groups)


def main() -> None:
    for name, simulate in SIMULATORS.items():
        rng = np.random.default_rng(zlib.crc32(get_example_name(simulate).encode()))
        with write_atomically(Path(__file__).parent / name / "data.R") as path:
            write_dump(simulate(rng), path)
            path.write_text(HEADING + path.read_text(encoding="utf-8"), encoding="utf-8")


if __name__ == "__main__":
    main()
