"""Replace the markers of `library.functionals` by solvers, once the graph is complete.

The nodes between a function's bound variables and its values become a subprogram. The other nodes
that they read are its parameters: operands of the solver, computed once for each solution.
"""

import functools

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.codegen.subprogram import Formula, Subprogram
from jagslite.errors import ModelError
from jagslite.graph.arrays import Array
from jagslite.graph.unroll import Unroller
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr, unpack_vector
from jagslite.ir.functions import select_element
from jagslite.ir.refs import NOT_A_NUMBER, ZERO, are_nodes, encode_constants
from jagslite.jit.pointers import Ints, Mask
from jagslite.library import interval_solvers, ode_solver
from jagslite.library.functionals import BOUND_VARIABLE, INTEGRAL_MARKER, ODE_MARKER, ROOT_MARKER

# For each marker: its operations, and the possible causes of a failure.
_SOLVERS = {
    ODE_MARKER.code: (
        ode_solver.SOLVERS,
        "the solution of its differential equations is infinite or undefined, or needs more than "
        f"{ode_solver.MAX_STEP_COUNT:,} steps",
    ),
    INTEGRAL_MARKER.code: (
        interval_solvers.INTEGRATORS,
        "its integral does not converge, or the function is undefined between the limits",
    ),
    ROOT_MARKER.code: (
        interval_solvers.ROOT_FINDERS,
        "its function does not pass through 0 from one limit to the other",
    ),
}


def resolve_functionals(unroller: Unroller) -> None:
    """Replace every marker. Elements that exist only inside a function are left without a value."""
    dag, factors = unroller.dag, unroller.factors
    bound_factors = [f for f in factors if f.distribution.spec is BOUND_VARIABLE]
    factors[:] = [f for f in factors if f not in bound_factors]
    bound_variables = np.concatenate([f.x.refs.ravel() for f in bound_factors])
    builder = _SolverBuilder(unroller)
    while len(markers := _find_innermost_markers(unroller)):
        is_dependent = dag.mark_descendants(bound_variables)
        for marker in markers.tolist():
            elements = unpack_vector(Expr(dag, np.array(marker)), int(dag.width[marker])).refs
            unroller.placeholders.append((elements, builder.build_results(marker, is_dependent)))
        unroller.resolve_placeholders()
    is_dependent = dag.mark_descendants(bound_variables)
    for factor in factors:
        if any(gather_mask(is_dependent, x.refs).any() for x in factor.get_parents()):
            is_read = dag.mark_ancestors(
                np.concatenate([x.refs.ravel() for x in factor.get_parents()])
            )
            source = next(f for f in bound_factors if is_read[f.x.refs].any())
            name = source.array.name
            subject = "`piecewise`, which" if name.startswith("_") else f"`{name}`, which"
            raise ModelError(
                f"`{factor.array.name}` depends on {subject} has a value only inside its function",
                factor.relation.position,
                "Use the result of the solver, and give the solver every state of the equations.",
            )
    unroller.random_indices = [
        use for use in unroller.random_indices if not gather_mask(is_dependent, use[0].refs).any()
    ]
    for array in unroller.arrays.values():
        if array.relation is not None:
            array.refs[gather_mask(is_dependent, array.refs)] = NOT_A_NUMBER


def _find_innermost_markers(unroller: Unroller) -> Ints:
    """Return the markers that the model reads and that depend on no other marker."""
    dag = unroller.dag
    roots = [array.refs for array in unroller.arrays.values() if array.relation is not None]
    roots += [x.refs for factor in unroller.factors for x in factor.get_parents()]
    nodes = np.flatnonzero(dag.mark_ancestors(np.concatenate([refs.ravel() for refs in roots])))
    markers = nodes[np.isin(dag.code[nodes], list(_SOLVERS))]
    is_dependent = dag.mark_descendants(markers)
    return markers[[not is_dependent[_get_operands(unroller, m)].any() for m in markers]]


def _get_operands(unroller: Unroller, node: int) -> Ints:
    dag = unroller.dag
    return dag.operands[dag.start[node] : dag.start[node + 1]].copy()


class _SolverBuilder:
    def __init__(self, unroller: Unroller) -> None:
        self._unroller, self._dag = unroller, unroller.dag
        self._get_operands = functools.partial(_get_operands, unroller)
        self._subprograms: dict[Formula, Subprogram] = {}
        self._dag.retained_arrays.append(self._subprograms)

    def build_results(self, marker: int, is_dependent: Mask) -> Ints:
        """Return the refs of the results of `marker`, which are constants if its operands are.

        `is_dependent` marks the nodes that depend on any bound variable.
        """
        dag, code, width = self._dag, int(self._dag.code[marker]), int(self._dag.width[marker])
        values, variables, tolerance, *operands = map(
            self._get_operands, self._get_operands(marker)
        )
        functions = [values]
        if code == ODE_MARKER.code:
            functions.append(self._select_increments(operands.pop(), variables, len(operands[1])))
        nodes, parameters = self._split_nodes(np.concatenate(functions), variables, is_dependent)
        if code == ODE_MARKER.code:
            self._validate_pieces(marker, nodes, variables[-1], len(operands[1]))
        inputs = [*variables.tolist(), *parameters]
        position = len(variables) - 2 if code == ODE_MARKER.code else 0
        addresses = [self._compile_function(refs, inputs, nodes, position) for refs in functions]
        # A jump at a fixed time keeps the solution differentiable; one that moves does not.
        fixed_variables = variables[-2:].tolist()
        is_smooth = self._is_differentiable(nodes, set(inputs) - set(fixed_variables))
        solvers, failure = _SOLVERS[code]
        vectors = [
            np.concatenate([encode_constants(addresses), tolerance]),
            np.array(parameters, np.int64),
            *operands,
        ]
        packed = [Expr(dag, refs).pack_vector() for refs in vectors]
        results = solvers[is_smooth](*packed, shape=(width,))
        if any(are_nodes(refs).any() for refs in vectors):
            return results.refs
        constants = evaluate(results)
        if not np.isfinite(constants).all():
            raise self._build_error(marker, f"has no value: {failure}")
        return encode_constants(constants)

    def _select_increments(self, increments: Ints, variables: Ints, block_count: int) -> Ints:
        """Return the increment of each state in the current block. Missing rows are 0."""
        if block_count == 1:
            return increments
        rows = np.full((block_count, len(variables) - 2), ZERO)
        rows.reshape(-1)[: len(increments)] = increments
        block = Expr(self._dag, variables[-1:])
        return select_element(Expr(self._dag, rows.T).pack_vector(), block).refs

    def _split_nodes(
        self, roots: Ints, variables: Ints, is_dependent: Mask
    ) -> tuple[list[int], list[int]]:
        """Return the nodes of the function with values `roots`, in order, and its parameters."""
        dag = self._dag

        def is_vector(node: int) -> bool:  # which cannot be an input of a program
            return bool(dag.code[node] == op.LIST or dag.width[node] > 1)

        candidates: dict[int, list[int]] = {}
        pending = roots[are_nodes(roots)].tolist()
        while pending:
            node = pending.pop()
            is_new = node >= len(is_dependent) - 1
            if node not in candidates and (is_new or is_dependent[node] or is_vector(node)):
                operands = self._get_operands(node)
                candidates[node] = operands[are_nodes(operands)].tolist()
                pending += candidates[node]
        varying = set(variables.tolist())
        for node in sorted(candidates):
            if not varying.isdisjoint(candidates[node]):
                varying.add(node)
        nodes, parameters, visited = [], [], set(variables.tolist())
        pending = roots[are_nodes(roots)].tolist()
        while pending:
            if (node := pending.pop()) not in visited:
                visited.add(node)
                if node in varying or is_vector(node):
                    nodes.append(node)
                    pending += candidates[node]
                else:
                    parameters.append(node)
        return sorted(nodes), parameters

    def _compile_function(
        self, values: Ints, inputs: list[int], nodes: list[int], position: int
    ) -> float:
        """Return the address of a subprogram that computes `values` from `inputs`."""
        dag, required = self._dag, set(values.tolist())
        for node in reversed(nodes):
            if node in required:
                required.update(self._get_operands(node).tolist())
        nodes = [node for node in nodes if node in required]
        indices = {node: index for index, node in enumerate(inputs + nodes)}

        def renumber_refs(refs: Ints) -> tuple[int, ...]:
            return tuple(indices.get(ref, ref) for ref in refs.tolist())

        formula = Formula(
            len(inputs),
            tuple(
                (int(dag.code[n]), int(dag.width[n]), renumber_refs(self._get_operands(n)))
                for n in nodes
            ),
            renumber_refs(values),
            position,
        )
        if formula not in self._subprograms:
            self._subprograms[formula] = Subprogram(formula)
        return self._subprograms[formula].address

    def _is_differentiable(self, nodes: list[int], moving: set[int]) -> bool:
        """Return whether no node without a gradient depends on the inputs in `moving`."""
        for node in nodes:
            if not moving.isdisjoint(self._get_operands(node).tolist()):
                if op.TRAITS[self._dag.code[node], op.FLAGS] & (op.DISCONTINUOUS | op.NO_GRADIENT):
                    return False
                moving.add(node)
        return True

    def _validate_pieces(self, marker: int, nodes: list[int], block: int, block_count: int) -> None:
        for node in nodes:
            if self._dag.code[node] == select_element.code:
                pieces, index = self._get_operands(node)
                if index == block and (count := self._dag.width[pieces]) != block_count:
                    cause = f"has {block_count} origins, but `piecewise` is given {count} values"
                    raise self._build_error(marker, cause)

    def _build_error(self, marker: int, predicate: str) -> ModelError:
        """Return an error about the first element that depends on `marker`."""
        is_dependent = self._dag.mark_descendants(np.array([marker]))
        candidates: list[tuple[int, Array, int]] = [
            (array.refs.flat[element], array, element)
            for array in self._unroller.arrays.values()
            for element in np.flatnonzero(gather_mask(is_dependent, array.refs))[:1].tolist()
        ]
        if not candidates:
            return ModelError(f"a parameter of a distribution {predicate}")
        _, array, element = min(candidates, key=lambda candidate: candidate[0])
        assert array.relation is not None
        relation = self._unroller.relations[array.relation[element]]
        return ModelError(f"`{array.name}` {predicate}", relation.position)
