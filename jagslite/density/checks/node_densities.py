"""The log density of each stochastic node, in coordinates that carry random effects along."""

from dataclasses import dataclass, replace

import numpy as np

from jagslite import library
from jagslite.codegen.program import Program, Registers
from jagslite.density.latent_nodes import LOCATION_FAMILIES
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint, build_censored_log_mass, build_censoring_constraints
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate, reciprocal
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import exp, log, sqrt, square
from jagslite.ir.operation import SUM
from jagslite.ir.refs import ONE, ZERO, are_nodes
from jagslite.ir.small_arrays import has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext

# For each distribution, the index of the parameter that is a precision or an inverse scale.
_PRECISION_INDEX = {"dnorm": 1, "dt": 1, "dlnorm": 1, "drw1": 0}
_PRECISION_INDEX |= {"car.normal": 3, "dcar_normal": 3, "car.proper": 5}
_RATE_INDEX = {"dlogis": 1, "ddexp": 1}


def collect_variables(factors: list[Factor]) -> Ints:
    """Return the variables that hold the unknown values of `factors`."""
    return np.unique(np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in factors)]))


def collect_parent_refs(factors: list[Factor]) -> Ints:
    """Return the refs of the parameters and bounds of `factors`."""
    return np.concatenate([NO_NODES, *(p.refs.ravel() for f in factors for p in f.get_parents())])


def find_node(factors: list[Factor], variable: int) -> tuple[Factor, str]:
    """Return the factor that holds `variable`, and the label of its array element."""
    factor = next(f for f in factors if has_any(f.x.refs == variable))
    return factor, factor.array.format_label(factor.elements[factor.x.refs == variable][0])


def build_scale(factor: Factor) -> Expr | None:
    """Return the scale of each node of `factor`, or None if it is not of a scale family."""
    name, parameters = factor.distribution.spec.name, factor.distribution.parameters
    if name in _PRECISION_INDEX:
        return reciprocal(sqrt(parameters[_PRECISION_INDEX[name]]))
    return reciprocal(parameters[_RATE_INDEX[name]]) if name in _RATE_INDEX else None


def collect_precisions(factors: list[Factor]) -> Ints:
    """Return the precisions of `factors` that depend on variables."""
    refs = [
        f.distribution.parameters[_PRECISION_INDEX[f.distribution.spec.name]].refs.ravel()
        for f in factors
        if f.distribution.spec.name in _PRECISION_INDEX
    ]
    precisions = np.concatenate([NO_NODES, *refs])
    return np.unique(precisions[are_nodes(precisions)])


def is_unbounded(factor: Factor) -> bool:
    """Return whether `factor` is neither truncated nor censored."""
    return len(factor.get_parents()) == len(factor.distribution.parameters)


def wrap_terms(dag: ExpressionGraph, refs: Ints) -> Terms:
    """Return one term for each node among `refs`, without expanding sums."""
    nodes = refs[are_nodes(refs)]
    return Terms(dag, np.ones(len(nodes)), np.full(len(nodes), ONE), nodes)


def split_independent(dag: ExpressionGraph, refs: Ints, variables: Ints, limit: int) -> list[Ints]:
    """Return at most `limit` sets of `variables`, no two of a set being read by one of `refs`."""
    terms = wrap_terms(dag, refs)
    rng, sets = np.random.default_rng(0), list[Ints]()
    while len(variables) and len(sets) < limit:
        selected = terms.find_independent_set(variables, rng.permutation(len(variables)) + 1)
        sets.append(variables[selected])
        variables = variables[~selected]
    return sets


class Evaluator:
    """Evaluates `refs` at a private copy of a position, which `assign` changes."""

    def __init__(self, dag: ExpressionGraph, refs: Ints, position: Floats, key: int = 0) -> None:
        self.dag = dag
        self.context = ChainContext(np.full(len(dag.variables), np.nan), key)
        self.context.state[: len(position)] = position
        self._registers = Registers(Program(Expr(dag, np.append(refs, ZERO))), self.context)

    def assign(self, variables: Ints, values: Floats | float) -> None:
        self.context.state[self.dag.get_state_indices(variables)] = values

    def evaluate(self) -> Floats:
        return self._registers.run(self._registers.prologue)[:-1].copy()


@dataclass(frozen=True)
class NodeDensities:
    """The factors of a joint density, and a `position` that holds a value for each variable."""

    dag: ExpressionGraph
    latent: list[Factor]
    observed: list[Factor]
    censored: list[Factor]
    position: Floats

    @staticmethod
    def from_joint(joint: Joint, position: Floats) -> "NodeDensities":
        return NodeDensities(joint.dag, joint.latent, joint.observed, joint.censored, position)

    @property
    def factors(self) -> list[Factor]:
        return self.latent + self.observed + self.censored

    def build_log_densities(self) -> Ints:
        """Return refs to the log density of each node, and then to the censoring terms.

        The nodes of `latent` come first, in order.
        """
        valued = self.latent + self.observed
        parts = [f.distribution.log_density(f.x).broadcast_to((len(f),)) for f in valued]
        parts += [term for f in self.latent for _, term in build_censoring_constraints(f)]
        parts += map(build_censored_log_mass, self.censored)
        return concatenate([Expr(self.dag, NO_NODES), *parts]).refs

    def add_variables(self, values: Expr) -> tuple["NodeDensities", Ints]:
        """Return a copy with a new variable for each of `values`, and those variables."""
        evaluator = Evaluator(self.dag, values.refs, self.position)
        position = np.concatenate([evaluator.context.state, evaluator.evaluate()])
        return replace(self, position=position), self.dag.add_variables(values.refs.size)

    def substitute(self, nodes: Ints, definitions: Ints) -> "NodeDensities":
        """Return a copy in whose parameters and bounds `definitions` replace `nodes`."""
        images, offset = (
            self.dag.substitute(collect_parent_refs(self.factors), nodes, definitions),
            0,
        )

        def take_image(x: Expr) -> Expr:
            nonlocal offset
            offset += x.refs.size
            return Expr(self.dag, images[offset - x.refs.size : offset].reshape(x.shape))

        def substitute_factor(factor: Factor) -> Factor:
            old = factor.distribution
            parameters = [take_image(parameter) for parameter in old.parameters]
            bounds = (old.lower, old.upper, *(factor.censoring_bounds or (None, None)))
            lower, upper, first, last = (bound and take_image(bound) for bound in bounds)
            return replace(
                factor,
                distribution=library.Distribution(old.spec, parameters, lower, upper, self.dag),
                censoring_bounds=factor.censoring_bounds and (first, last),
            )

        latent, observed, censored = (
            [substitute_factor(factor) for factor in group]
            for group in (self.latent, self.observed, self.censored)
        )
        return NodeDensities(self.dag, latent, observed, censored, self.position)

    def noncenter(self, rescale: bool) -> "NodeDensities":
        """Return the density of z in place of each random effect x = location + z.

        With `rescale`, x = location + scale · z. Both densities have the same integral.
        """
        rewritten = [_standardize(factor, rescale) for factor in self.latent]
        effects = [item for item in rewritten if item]
        if not effects:
            return self
        deviations = concatenate([item.deviation.reshape(-1) for item in effects])
        extended, variables = self.add_variables(deviations)
        latent, nodes, definitions = [], [], []
        for factor, item in zip(self.latent, rewritten, strict=True):
            if item is None:
                latent.append(factor)
                continue
            z, variables = np.split(variables, [factor.x.refs.size])
            standardized = Expr(self.dag, z.reshape(factor.x.shape))
            value = item.location + item.scale * standardized
            nodes.append(factor.x.refs.ravel())
            definitions.append((exp(value) if item.is_logarithmic else value).refs.ravel())
            latent.append(replace(factor, x=standardized, distribution=item.distribution))
        return replace(extended, latent=latent).substitute(
            np.concatenate(nodes), np.concatenate(definitions)
        )

    def center(self, variables: Ints) -> "NodeDensities":
        """Return the density of w = g·z in place of each z that the model writes as non-centred.

        Such a z is normal with mean 0, and is multiplied by a positive function g of `variables`.
        """
        dag, model = self.dag, self
        nodes = np.flatnonzero(dag.mark_ancestors(collect_parent_refs(self.factors)))
        pairs = dag.list_operands(nodes[dag.code[nodes] == SUM])[1].reshape(-1, 2)
        z, g = np.concatenate([pairs, pairs[:, ::-1]]).T
        is_scale = gather_mask(dag.mark_descendants(variables), g) & (dag.get_bounds(g)[0] >= 0)
        multiplier = np.full(len(dag), ONE)
        multiplier[z[is_scale & are_nodes(z)]] = g[is_scale & are_nodes(z)]
        for index, factor in enumerate(self.latent):
            spec, parameters = factor.distribution.spec, factor.distribution.parameters
            if spec.name != "dnorm" or not is_unbounded(factor):
                continue
            scale = Expr(dag, multiplier[factor.x.refs])
            is_standard = (parameters[0].refs == ZERO).all() and not parameters[1].is_symbolic.any()
            depends_on_z = gather_mask(dag.mark_descendants(factor.x.refs), scale.refs).any()
            if not is_standard or not scale.is_symbolic.any() or depends_on_z:
                continue
            model, w = model.add_variables(scale * factor.x)
            precision = parameters[1] * square(reciprocal(scale))
            distribution = library.Distribution(spec, [parameters[0], precision])
            latent = list(model.latent)
            latent[index] = replace(factor, x=Expr(dag, w), distribution=distribution)
            definitions = Expr(dag, w) * reciprocal(scale)
            model = replace(model, latent=latent).substitute(factor.x.refs, definitions.refs)
        return model


@dataclass(frozen=True)
class _Standardized:
    """x (or log x) = `location` + `scale` · `deviation`, where `deviation` has `distribution`."""

    location: Expr
    scale: Expr
    deviation: Expr
    distribution: library.Distribution
    is_logarithmic: bool


def _standardize(factor: Factor, rescale: bool) -> _Standardized | None:
    x, spec = factor.x, factor.distribution.spec
    parameters, scale = list(factor.distribution.parameters), rescale and build_scale(factor)
    has_location = spec.name in LOCATION_FAMILIES
    if not (has_location or scale) or not is_unbounded(factor) or not x.is_symbolic.all():
        return None
    if not any(parameter.is_symbolic.any() for parameter in parameters):
        return None
    location = x.wrap_operand(0.0)
    if has_location:
        location = parameters[0].reshape(-1, *x.shape[1:])
        parameters[0] = x.wrap_operand(np.zeros(parameters[0].shape))
    if scale:
        parameters[(_PRECISION_INDEX | _RATE_INDEX)[spec.name]] = x.wrap_operand(np.ones(1))
        scale = scale.reshape(-1, *(1,) * (len(x.shape) - 1))
    else:
        scale = x.wrap_operand(1.0)
    is_logarithmic = spec.name == "dlnorm"
    standard_spec = library.find_distribution("dnorm") if is_logarithmic else spec
    assert standard_spec
    deviation = ((log(x) if is_logarithmic else x) - location) * reciprocal(scale)
    distribution = library.Distribution(standard_spec, parameters, dag=x.dag)
    return _Standardized(location, scale, deviation, distribution, is_logarithmic)
