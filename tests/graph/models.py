"""Small models from their bodies. A body's first line is line 1."""

import numpy as np

import jagslite


def build_model(body, data=None, inits=None, preamble="", chains=1, **options):
    text = f"{preamble} model {{ {body} }}"
    return jagslite.Model(text, data, inits, chains, seed=1, cores=1, **options)


def sample_node(body, data=None, name="a", draw_count=4000, **options):
    model = build_model(body, data, **options)
    model.update(200)
    return model.sample(draw_count, [name], check=False)[name][0]


def evaluate_node(body, data=None, name="a", **options):
    return sample_node(body, data, name, 1, **options)[0]


def assert_mean(x, expected):
    """Assert that the independent draws `x` have the mean `expected`."""
    assert np.all(np.abs(x.mean(axis=0) - expected) < 4.5 * x.std(axis=0) / len(x) ** 0.5)
