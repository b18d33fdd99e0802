"""Generate the reference page: `python -m jagslite.library.reference [FILE]`."""

import math
import sys
from collections.abc import Iterable, Sequence

from jagslite.library.custom import MAX_ARGUMENTS
from jagslite.library.derived import derive_functions
from jagslite.library.registry import DISTRIBUTION_GROUPS, FUNCTION_GROUPS
from jagslite.library.specs import DistributionSpec, FunctionSpec
from jagslite.output_files import write_atomically

_INTRODUCTION = """\
# Distributions and functions

Everything here is always available; there are no modules to load.
`python -m jagslite.library.reference` writes this page from `jagslite/library/`.

- `p[]` is a vector and `R[,]` a square matrix. Any other parameter is a scalar.
- **T** marks the distributions that take `T(lower, upper)`. Both ends are included.
- `logdensity.foo(x, ...)` is the log density of `dfoo`, with all its constants, and -∞ outside the
  support. Every distribution with named parameters has one.
- `dfoo(x, ...)`, `pfoo(x, ...)` and `qfoo(prob, ...)` are the density, P(X ≤ x) and the quantile.
  They act on each element. They have no aliases, since R's `pbinom` takes its arguments in a
  different order.
- OpenBUGS's `pdf.foo(x, ...)` and `dev.foo(x, ...)` are the density and -2 times its logarithm.
  Where **T** is marked, `cdf.foo`, `rel.foo` and `haz.foo` are P(X ≤ x), P(X > x) and the hazard.
- OpenBUGS's `x[1:n] ~ rand.walk(tau)` and `stoch.trend(tau)` are `drw1` and `drw2` at `1:n`.
  `replicate.post(y[i])` is a new draw from the distribution of `y[i]`, and `post.p.value(y[i])` is
  1 if that draw is below `y[i]`. For vectors, they are `replicate.postM` and `p.valueM`.
- An observable function may follow `~`. With data on its left, the likelihood is 1 where the
  equation holds and 0 elsewhere. Without data it is an ordinary function.
- A function of an argument outside its domain is NaN. Comparisons, logical operators, `step`, the
  condition of `ifelse`, `max`, `min`, `sort` and `rank` propagate NaN. The branch of `ifelse` that
  is not selected may be NaN.
- In `dnegbin(p, r)`, write the probability as `r / (r + mu)` or an equivalent ratio. The density is
  then accurate for any r, although p itself rounds to 1.
"""
# The compiler evaluates these itself, from shapes rather than values.
_SIZES = [
    ("`m:n`", "The integers from m to n; empty if n is below m"),
    ("`length(x)`", "The number of elements of a variable or a subset"),
    ("`dim(x)`", "The extents of a variable or a subset"),
]
_CUSTOM = f"""\
## Your own functions and distributions

Decorate a Python function of up to {MAX_ARGUMENTS} floats. Numba compiles it at once, and models
call it by its name.

```python
import math

import jagslite


@jagslite.function
def hill(dose, half, steepness):
    return 1 / (1 + (half / dose) ** steepness)


def draw_gumbel(generator, location, scale):
    return location - scale * math.log(generator.standard_exponential())


@jagslite.distribution(draw=draw_gumbel)
def dgumbel(x, location, scale):
    z = (x - location) / scale
    return -math.log(scale) - z - math.exp(-z)


model = \"\"\"model {{
  top ~ dunif(0, 20)
  for (i in 1:4) {{ peak[i] ~ dgumbel(top * hill(dose[i], 2, 1.5), 1) }}
}}\"\"\"
fit = jagslite.sample(model, data={{"dose": [1, 2, 4, 8], "peak": [2.9, 5.4, 7.1, 9.6]}}, seed=1)
```

A distribution is its log density, with the value first. For an invalid argument, return -∞ or NaN,
or raise an exception. Global variables are read once, when the function is decorated. The names
of JAGS's own functions and distributions are reserved. Your definition of a name from another
dialect, such as `dgumbel` above, replaces the built-in one.

| Option | Default | Meaning |
| --- | --- | --- |
| `name` | the function's own | The name in models |
| `smooth` | `True` | `False` if the function has jumps, so that no sampler relies on its gradient |
| `support` | `(-inf, inf)` | For a distribution: its lowest and highest values |
| `discrete` | `False` | For a distribution: its values are integers |
| `draw` | none | For a distribution: `draw(generator, ...)`, given a NumPy `Generator` |
"""


def _format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = (" | ".join(cell.replace("|", "\\|") for cell in line) for line in lines)
    return f"## {title}\n\n" + "".join(f"| {line} |\n" for line in cells)


def _format_names(call: str, aliases: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in (call, *aliases))


def _format_function_row(spec: FunctionSpec) -> list[str]:
    if spec.name[0].isalpha():
        call = f"{spec.name}({spec.arguments})"
    else:
        call = f"x {spec.name} y" if spec.arity[1] == 2 else f"{spec.name}x"
    return [_format_names(call, spec.aliases), spec.meaning]


def _format_support(spec: DistributionSpec) -> str:
    kind = "integer" if spec.discrete else "real"
    bounds = [f"≥ {spec.low:g}"] * (spec.low > -math.inf) + [f"≤ {spec.high:g}"] * (
        spec.high < math.inf
    )
    limits = dict.fromkeys(limit.phrase for limit in (spec.lower_bound, spec.upper_bound) if limit)
    shape = ("", " vector", " matrix")[spec.rank]
    conditions = [condition.phrase for condition in spec.value_conditions]
    phrases = [phrase.removeprefix("the value ") for phrase in (*limits, *conditions)]
    return "; ".join([", ".join([kind + shape, *bounds]), *dict.fromkeys(phrases)])


def _format_distribution_row(spec: DistributionSpec) -> list[str]:
    arguments = ", ".join(p.name + ("", "[]", "[,]")[p.rank] for p in spec.parameters)
    if spec.observable and not spec.parameters:
        arguments = spec.observable.arguments
    conditions = [
        f"{p.name} {' and '.join(c.phrase for c in p.domain)}" for p in spec.parameters if p.domain
    ]
    conditions += [condition.phrase for condition in spec.parameter_conditions]
    forms = [f"`{f.name}`" for f in derive_functions(spec) if f.name[0] in "pq"]
    return [
        _format_names(f"{spec.name}({arguments})", spec.aliases),
        spec.meaning,
        _format_support(spec),
        "; ".join(conditions),
        ", ".join(["T"] * spec.is_truncatable + forms),
    ]


def render_page() -> str:
    header = ["Distribution", "Meaning", "Value", "Parameters", "Also"]
    sections = [_INTRODUCTION]
    for title, distributions in DISTRIBUTION_GROUPS.items():
        sections.append(_format_table(title, header, map(_format_distribution_row, distributions)))
    for title, functions in FUNCTION_GROUPS.items():
        sections.append(
            _format_table(title, ["Call", "Meaning"], map(_format_function_row, functions))
        )
    return "\n".join(
        [*sections, _format_table("Ranges and sizes", ["Call", "Meaning"], _SIZES), _CUSTOM]
    )


if __name__ == "__main__":
    with write_atomically(sys.argv[1] if sys.argv[1:] else "docs/reference.md") as path:
        path.write_text(render_page(), encoding="utf-8")
