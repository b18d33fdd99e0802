"""The random model with a hard posterior that each seed selects; see `hard_cases`."""

import numpy as np

from tests.random_models import count_families, indicator_families, multimodal_families

FAMILIES = (*multimodal_families.FAMILIES, *indicator_families.FAMILIES, *count_families.FAMILIES)


def get_family_name(seed):
    return FAMILIES[seed % len(FAMILIES)].__name__.removeprefix("generate_")


def generate_hard_case(seed, resolution=1):
    """Consecutive seeds cycle through the families. `resolution` multiplies the grid sizes."""
    with np.errstate(divide="ignore"):
        return FAMILIES[seed % len(FAMILIES)](np.random.default_rng(seed), resolution)
