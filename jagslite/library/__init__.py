"""The functions and distributions of the model language, with one specification each."""

from jagslite.library.custom import distribution, function
from jagslite.library.distribution_batch import Distribution
from jagslite.library.matrices import inverse, logdet
from jagslite.library.registry import (
    find_distribution,
    find_function,
    get_distribution_names,
    get_function_names,
)
from jagslite.library.special import lgamma, log_rising_factorial, logfact
from jagslite.library.specs import DistributionSpec, FunctionSpec, Parameter, ShapeError

__all__ = [
    "Distribution",
    "DistributionSpec",
    "FunctionSpec",
    "Parameter",
    "ShapeError",
    "distribution",
    "find_distribution",
    "find_function",
    "function",
    "get_distribution_names",
    "get_function_names",
    "inverse",
    "lgamma",
    "log_rising_factorial",
    "logdet",
    "logfact",
]
