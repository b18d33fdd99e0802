"""Fixes to suggest for unknown names, including those from R, Stan and WinBUGS."""

from collections.abc import Iterable

from jagslite.errors import format_suggestion

_CONSTANT_HINTS = {
    "TRUE": "Write 1.",
    "FALSE": "Write 0.",
    "pi": "Define it, as `pi <- 4 * atan(1)`.",
    "Inf": "Leave a bound out, as in `T(0,)`, or use a large number.",
    "NA": "Only the data can hold missing values.",
}
_FUNCTION_HINTS = {
    "ln": "Write `log(x)`.",
    "log10": "Write `log(x) / log(10)`.",
    "var": "Write `sd(x)^2`.",
    "nrow": "Write `length(x[,1])`.",
    "ncol": "Write `length(x[1,])`.",
    "solve": "Write `inverse(A)`.",
    "lgamma": "Write `loggam(x)`.",
    "gamma": "Write `exp(loggam(x))`.",
    "expit": "Write `ilogit(x)`.",
    "inv_logit": "Write `ilogit(x)`.",
    "cumsum": "Write `s[i] <- sum(x[1:i])` in a loop.",
}
_DISTRIBUTION_HINTS = {
    "normal": "Write `dnorm(mean, precision)`, where the precision is 1 / sd^2.",
    "uniform": "Write `dunif(a, b)`.",
    "bernoulli": "Write `dbern(p)`.",
    "binomial": "Write `dbin(p, n)`.",
    "poisson": "Write `dpois(mean)`.",
    "cauchy": "Write `dt(centre, 1 / scale^2, 1)`.",
    "geom": "Write `dnegbin(p, 1)`, which counts the failures before the first success.",
    "invgamma": "Give the reciprocal a `dgamma` distribution.",
}


def suggest_variable_fix(name: str, known_names: Iterable[str], counters: Iterable[str]) -> str:
    if name in counters:
        return f"The counter `{name}` exists only inside its loop. Check the braces."
    return (
        _CONSTANT_HINTS.get(name)
        or format_suggestion(name, known_names)
        or "Give it a value in the data, a prior with `~`, or a formula with `<-`."
    )


def suggest_function_fix(name: str, known_names: Iterable[str]) -> str:
    return (
        _FUNCTION_HINTS.get(name)
        or format_suggestion(name, known_names)
        or f"If `{name}` is a variable, an index needs `[ ]` and a product needs `*`."
    )


def suggest_distribution_fix(name: str, known_names: Iterable[str]) -> str:
    return _DISTRIBUTION_HINTS.get(name.lower().removeprefix("d")) or format_suggestion(
        name, known_names
    )
