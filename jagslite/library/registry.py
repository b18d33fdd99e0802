"""The registry of functions and distributions, by name."""

from jagslite.library import (
    arrays,
    circular,
    continuous,
    correlation,
    discrete,
    elementwise,
    fields,
    first_passage,
    geostatistics,
    multivariate,
    nimble,
    nimble_functions,
    observables,
    openbugs,
    operators,
    order_statistics,
    positive,
    proper_fields,
    reliability,
)
from jagslite.library.derived import derive_functions, derive_property_function
from jagslite.library.reserved_names import RESERVED_NAMES
from jagslite.library.specs import DistributionSpec, FunctionSpec

DISTRIBUTION_GROUPS = {
    "Continuous distributions": continuous.DISTRIBUTIONS + positive.DISTRIBUTIONS,
    "Lifetimes and extreme values": (*reliability.DISTRIBUTIONS, first_passage.INVERSE_GAUSSIAN),
    "Scales, angles and response times": (
        *reliability.SCALE_PRIORS,
        circular.VON_MISES,
        first_passage.WIENER,
    ),
    "Discrete distributions": discrete.DISTRIBUTIONS,
    "Multivariate distributions": (*multivariate.DISTRIBUTIONS, fields.RANDOM_WALK),
    "Correlation matrices": correlation.DISTRIBUTIONS,
    "Spatial distributions": (
        fields.AUTOREGRESSIONS + proper_fields.DISTRIBUTIONS + geostatistics.DISTRIBUTIONS
    ),
    "Observable functions": observables.DISTRIBUTIONS,
    "Distributions for OpenBUGS models": openbugs.DISTRIBUTIONS,
    "Distributions for NIMBLE models": nimble.DISTRIBUTIONS,
}
FUNCTION_GROUPS = {
    "Operators": (*operators.OPERATORS, arrays.MATRIX_PRODUCT),
    "Elementwise functions": elementwise.FUNCTIONS,
    "Functions of arrays": arrays.FUNCTIONS + order_statistics.FUNCTIONS,
    "Densities of response times": first_passage.FUNCTIONS,
    "Spatial functions": proper_fields.FUNCTIONS,
    "Functions for OpenBUGS models": openbugs.FUNCTIONS,
    "Functions for NIMBLE models": nimble_functions.FUNCTIONS,
}
BUILT_IN: set[str] = set()
RESERVED = set(RESERVED_NAMES)
USER_FUNCTION_NAMES: set[str] = set()  # including those derived from a user's distribution
USER_DISTRIBUTION_NAMES: set[str] = set()
# Names that only a dialect's translator can write. Its module adds them when it is first needed.
INTERNAL_FUNCTIONS: dict[str, FunctionSpec] = {}
INTERNAL_DISTRIBUTIONS: dict[str, DistributionSpec] = {}
_functions: dict[str, FunctionSpec] = {}
_distributions: dict[str, DistributionSpec] = {}


def add_function(spec: FunctionSpec) -> None:
    _functions.update(dict.fromkeys((spec.name, *spec.aliases), spec))


def add_distribution(spec: DistributionSpec) -> None:
    _distributions.update(dict.fromkeys((spec.name, *spec.aliases), spec))
    for function in derive_functions(spec):
        add_function(function)
        if spec.name in RESERVED_NAMES:
            RESERVED.add(function.name)
    if spec.observable:
        add_function(spec.observable)


def add_user_function(spec: FunctionSpec) -> None:
    add_function(spec)
    USER_FUNCTION_NAMES.add(spec.name)


def add_user_distribution(spec: DistributionSpec) -> None:
    """Register `spec`, and remove the derived functions of a built-in one that it replaces."""
    if (replaced := _distributions.get(spec.name)) and replaced.name == spec.name:
        for name in {f.name for f in derive_functions(replaced)} - USER_FUNCTION_NAMES - RESERVED:
            del _functions[name]
    _distributions[spec.name] = spec
    USER_DISTRIBUTION_NAMES.add(spec.name)
    for function in derive_functions(spec):
        if function.name not in RESERVED:  # a user's `norm` must not replace `logdensity.norm`
            add_user_function(function)


def is_user_defined(name: str) -> bool:
    """Return whether `name` is a user's function or distribution."""
    return name in USER_FUNCTION_NAMES or name in USER_DISTRIBUTION_NAMES


def find_function(name: str) -> FunctionSpec | None:
    if name in _functions:
        return _functions[name]
    if name in INTERNAL_FUNCTIONS:
        return INTERNAL_FUNCTIONS[name]
    prefix, _, stem = name.partition(".")
    spec = _distributions.get(f"d{stem}")
    return derive_property_function(spec, prefix, name) if spec else None


def find_distribution(name: str) -> DistributionSpec | None:
    return _distributions.get(name) or INTERNAL_DISTRIBUTIONS.get(name)


def get_function_names() -> list[str]:
    return list(_functions)


def get_distribution_names() -> list[str]:
    return list(_distributions)


def _add_built_in() -> None:
    for functions in FUNCTION_GROUPS.values():
        for function in functions:
            add_function(function)
    for distributions in DISTRIBUTION_GROUPS.values():
        for distribution in distributions:
            add_distribution(distribution)
    BUILT_IN.update([*_functions, *_distributions, "length", "dim"])


_add_built_in()
