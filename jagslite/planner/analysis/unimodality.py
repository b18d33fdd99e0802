"""Finds the variables in which the structure of a model allows several modes.

A log-concave density has one mode, and a log-concave distribution of a linear predictor is
log-concave. These structures are not log-concave, but are exempt too, as a second mode is rare:
    1. a monotone link to any parameter but the location of a continuous distribution;
    2. an unknown scale, and a positive scale times a linear predictor, unless normal data lie
       far outside the normal prior of their mean;
    3. a t prior on a scale, and a product of coefficients in the prior of an array;
    4. sums and products of probabilities in `dcat` or in the prior of a discrete node;
    5. a summed-out node that multiplies the parameter of a discrete distribution.
Every other function of a continuous variable, every t distribution and every mixture is reported.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from jagslite.density.latent_nodes import LOCATION_FAMILIES
from jagslite.graph.arrays import Factor
from jagslite.ir import operation as op
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.node_table import NODE_COUNT, NodeTable, get_trait
from jagslite.ir.refs import convert_refs_to_indices, decode_constant, is_node
from jagslite.ir.small_arrays import find_nonzero, has_any
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints
from jagslite.planner.state import PlannerState

# The form of a node as a function of the continuous variables. A scale is a positive variable or
# a product of powers of those. A link is a monotone function of a linear form.
_CONSTANT, _SCALE, _LINEAR, _LINK = range(4)
# Features, which a node passes to its descendants. A curve is a sum or signed product of links.
_SUMMED_OUT, _SELECTION, _CURVE, _PRODUCT, _NONMONOTONE = (1 << k for k in range(5))
_SIGNED_PRODUCT = 1 << 5  # of any two variable forms, which by itself makes no variable a suspect
# The roles of operations.
_OTHER, _MONOTONE, _EXP, _LOG, _POWER, _DIVIDE, _SELECT, _WHERE, _IDENTITY = range(9)
_ROLE_NAMES = {
    _MONOTONE: "less less_equal log1mexp normal_quantile expm1 arccos power tail quantile "
    "cholesky_inverse general_inverse cholesky_logdet",
    _EXP: "exp",
    _LOG: "log_primitive",
    _POWER: "sqrt square reciprocal absolute",
    _DIVIDE: "divide",
    _SELECT: "select_element",
    _WHERE: "where",
    _IDENTITY: "sort mask_invalid clip_to_interior restrict_to_support",
}
_HEAVY_TAILED = frozenset({"dt", "dnt", "dmt", "dnormmix", "dloglik"})


class _Forms(NamedTuple):
    """One entry for each node, and a last one for constants."""

    form: Ints
    features: Ints
    new_features: Ints  # those that the node adds to its operands'
    prior_mean: Floats
    prior_variance: Floats  # infinite unless the node is linear in variables with normal priors


class ModeSuspects(NamedTuple):
    variables: Ints  # latent, of any type, and possibly eliminated from the chain
    nonlinear_variables: Ints  # those that are not merely a factor of a product
    has_mixture: bool  # whose components may be exchangeable
    product_factors: list[Factor]  # once for each parameter with a signed product, even if exempt
    has_only_heavy_priors: bool = False  # there is no other cause


def find_mode_suspects(state: PlannerState, min_conflict: float) -> ModeSuspects:
    """Return the variables that may cause several modes.

    Data conflict with a prior if they are `min_conflict` of its standard deviations from its mean.
    """
    dag, joint, forms = state.dag, state.joint, _classify_nodes(state)
    origins, has_mixture, product_factors = [], False, []
    causes: list[Ints] = []
    heavy_priors: list[Ints] = []
    for is_latent, factors in ((True, joint.latent), (False, joint.observed + joint.censored)):
        for factor in factors:
            spec = factor.distribution.spec
            if not spec.discrete and _has_heavy_tails(factor, is_latent):
                locations = [factor.x.refs, factor.distribution.parameters[0].refs]
                (heavy_priors if is_latent else causes).extend(locations)
                has_mixture |= spec.name == "dnormmix"
            for position, parameter in enumerate(factor.distribution.parameters):
                if parameter.is_constant:
                    continue
                nodes = convert_refs_to_indices(parameter.refs, len(dag)).ravel()
                features = int(np.bitwise_or.reduce(forms.features[nodes]))
                if features & _SIGNED_PRODUCT:
                    product_factors.append(factor)
                features &= ~(_get_exempt_features(factor, is_latent) | _SIGNED_PRODUCT)
                if features & (_SUMMED_OUT | _SELECTION):
                    causes += [factor.x.refs, parameter.refs]
                    has_mixture = True
                elif features:
                    origins.append(parameter.refs.ravel())
                elif (
                    position == 0
                    and spec.name in LOCATION_FAMILIES
                    and (
                        forms.form[nodes].max() == _LINK
                        or _has_conflict(factor, nodes, forms, min_conflict)
                    )
                ):
                    causes.append(parameter.refs)
    has_only_heavy_priors = not causes and not origins
    if has_only_heavy_priors and not heavy_priors:
        return ModeSuspects(NO_NODES, NO_NODES, False, product_factors)
    new_features = forms.new_features * dag.mark_ancestors(np.concatenate([NO_NODES, *origins]))
    new_features &= ~_SIGNED_PRODUCT
    refs = np.concatenate([NO_NODES, *(each.ravel() for each in causes + heavy_priors)])
    variables, nonlinear_variables = (
        dag.variables[dag.mark_ancestors(np.append(refs, find_nonzero(mask)))[dag.variables]]
        for mask in (new_features, new_features & ~_PRODUCT)
    )
    has_mixture = has_mixture and not any(map(_has_distinct_known_weights, joint.latent))
    return ModeSuspects(
        variables, nonlinear_variables, has_mixture, product_factors, has_only_heavy_priors
    )


def _has_distinct_known_weights(factor: Factor) -> bool:
    """Such components are not exchangeable, even if two labellings have equal mass by chance."""
    name = factor.distribution.spec.name
    if name not in ("dcat", "dbern") or factor.distribution.parameters[0].is_symbolic.any():
        return False
    weights = np.atleast_1d(factor.distribution.parameters[0].values[0])
    weights = np.append(weights, 1 - weights) if name == "dbern" else weights
    return len(np.unique(weights)) == len(weights)


def _has_heavy_tails(factor: Factor, is_latent: bool) -> bool:
    distribution = factor.distribution
    if distribution.spec.name not in _HEAVY_TAILED:
        return False
    is_scale = is_latent and (factor.x.dag.get_bounds(factor.x.refs)[0] >= 0).all()
    return not (is_scale and distribution.spec.name == "dt")


def _get_exempt_features(factor: Factor, is_latent: bool) -> int:
    spec = factor.distribution.spec
    if not spec.discrete:
        return _PRODUCT if is_latent and factor.elements.size > 1 else 0
    return _SUMMED_OUT | (_SELECTION | _CURVE if is_latent or spec.name == "dcat" else 0)


def _has_conflict(factor: Factor, means: Ints, forms: _Forms, min_conflict: float) -> bool:
    """Return whether an unknown scale could explain data that the prior of their mean excludes."""
    if factor.distribution.spec.name != "dnorm":
        return False
    squares = (factor.x.values - forms.prior_mean[means]) ** 2 / forms.prior_variance[means]
    return bool(
        has_any(squares > min_conflict**2) and not factor.distribution.parameters[1].is_constant
    )


@functools.cache
def _build_roles(operation_count: int) -> Ints:
    """Return the role of each opcode. `operation_count` renews the cache after a new operation."""
    roles = np.full(operation_count + op.ELEMENT + 1, _IDENTITY)
    by_name = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
    for code, operation in op.OPERATIONS.items():
        roles[code] = by_name.get(
            operation.name, _MONOTONE if operation.flags & op.INCREASING else _OTHER
        )
    return roles


def _classify_nodes(state: PlannerState) -> _Forms:
    dag, size = state.dag, len(state.dag) + 1
    form, features, new_features = np.zeros((3, size), np.int64)
    forms = _Forms(form, features, new_features, np.zeros(size), np.full(size, math.inf))
    features[dag.variables] = _SUMMED_OUT * dag.is_integer[dag.variables]
    features[state.chain_variables] = 0
    for factor in state.joint.latent:
        if factor.distribution.spec.name == "dnorm":
            mean, precision = (parameter.values for parameter in factor.distribution.parameters)
            nodes = convert_refs_to_indices(factor.x.refs, size - 1)
            forms.prior_mean[nodes], forms.prior_variance[nodes] = mean, 1 / precision
    _propagate_forms(dag.table, _build_roles(len(op.OPERATIONS)), forms)
    return forms


@native_function
def _propagate_forms(table: NodeTable, roles: Ints, forms: _Forms) -> int:
    for node in range(table.sizes[NODE_COUNT]):
        code = table.code[node]
        if code == op.VARIABLE:
            if not table.is_integer[node]:
                forms.form[node] = _SCALE if table.low[node] >= 0 else _LINEAR
            continue
        inherited = 0
        for k in range(table.start[node], table.start[node + 1]):
            if is_node(table.operands[k]):
                inherited |= forms.features[table.operands[k]]
        if code == op.SUM:
            form, feature = _classify_sum(table, node, forms)
        else:
            form, feature = _classify_operation(table, node, roles[code], forms)
        forms.form[node], forms.features[node] = form, inherited | feature
        forms.new_features[node] = feature
    return 0


@jit_helper(forceinline=True)
def _get_form(forms: _Forms, ref: int) -> int:
    form: int = forms.form[ref] if is_node(ref) else _CONSTANT
    return form


@jit_helper
def _classify_product(
    table: NodeTable, a: int, b: int, form_a: int, form_b: int
) -> tuple[int, int]:
    if form_a == _CONSTANT or form_b == _CONSTANT:
        return form_a + form_b, 0
    is_positive = table.low[a] >= 0 and table.low[b] >= 0
    if is_positive and table.high[a] <= 1 and table.high[b] <= 1:
        return _LINK, 0
    if max(form_a, form_b) == _LINK:
        return _LINK, 0 if is_positive else _CURVE
    if min(form_a, form_b) == _SCALE:
        return max(form_a, form_b), 0
    return _LINEAR, _PRODUCT


@jit_helper
def _classify_sum(table: NodeTable, node: int, forms: _Forms) -> tuple[int, int]:
    """Return the form and the new features of a sum, and set its prior moments."""
    form, feature, active_count, mean, variance = _CONSTANT, 0, 0, 0.0, 0.0
    for k in range(table.start[node], table.start[node + 1], 2):
        a, b = table.operands[k], table.operands[k + 1]
        if is_node(a):
            a, b = b, a
        term_form, term_feature = _classify_product(
            table, a, b, _get_form(forms, a), _get_form(forms, b)
        )
        if is_node(a):
            variance = math.inf
            if a == b and term_feature:
                term_feature = _NONMONOTONE
            elif forms.form[a] and forms.form[b] and min(table.low[a], table.low[b]) < 0:
                feature |= _SIGNED_PRODUCT
            is_gated = (forms.features[a] | forms.features[b]) & _SUMMED_OUT
            if is_gated and term_form != _CONSTANT and table.low[a] >= 0 and table.low[b] >= 0:
                term_form = _LINK
        elif is_node(b):
            mean += decode_constant(a) * forms.prior_mean[b]
            variance += decode_constant(a) ** 2 * forms.prior_variance[b]
        else:
            mean += decode_constant(a) * decode_constant(b)
        form, feature = max(form, term_form), feature | term_feature
        active_count += term_form != _CONSTANT
    forms.prior_mean[node], forms.prior_variance[node] = mean, variance
    if form == _SCALE and (table.start[node + 1] > table.start[node] + 2 or table.low[node] < 0):
        form = _LINEAR
    return form, feature | (_CURVE if form == _LINK and active_count > 1 else 0)


@jit_helper
def _classify_operation(table: NodeTable, node: int, role: int, forms: _Forms) -> tuple[int, int]:
    start, end = table.start[node], table.start[node + 1]
    form, active_count, operand = _CONSTANT, 0, 0
    for k in range(start, end):
        if _get_form(forms, table.operands[k]) != _CONSTANT:
            operand = table.operands[k]
            form, active_count = max(form, forms.form[operand]), active_count + 1
    if role in (_SELECT, _WHERE):
        index = table.operands[start + (role == _SELECT)]
        if _get_form(forms, index) != _CONSTANT:
            return _LINK, _NONMONOTONE
        return form, _SELECTION if is_node(index) and forms.features[index] & _SUMMED_OUT else 0
    if form == _CONSTANT or role == _IDENTITY:
        return form, 0
    if role == _DIVIDE:
        a, b = table.operands[start], table.operands[start + 1]
        form_b = _get_form(forms, b)
        if form_b > _SCALE and table.low[b] < 0:
            return _LINK, _NONMONOTONE
        return _classify_product(
            table, a, b, _get_form(forms, a), _LINK if form_b > _SCALE else form_b
        )
    if role == _EXP and table.code[operand] == op.VARIABLE:
        return _SCALE, 0
    if form == _SCALE and role in (_POWER, _LOG):
        return _SCALE if role == _POWER else _LINEAR, 0
    is_probability = table.low[operand] >= -1 and table.high[operand] <= 1 and form != _LINK
    if is_probability and role in (_LOG, _MONOTONE) and table.low[node] == -math.inf:
        return _LINEAR, 0  # a coefficient whose prior is given as that of a probability
    # An even or singular power is monotone on the positive numbers.
    is_signed_power = (
        (role == _POWER or get_trait(table, table.code[node], op.FLAGS) & op.KEEPS_SIGN)
        and not get_trait(table, table.code[node], op.FLAGS) & op.INCREASING
        and table.low[operand] < 0
    )
    if role == _OTHER or is_signed_power:
        return _LINK, _NONMONOTONE
    return _LINK, _CURVE if active_count > 1 else 0
