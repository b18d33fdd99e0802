"""The topological order of names, compared with the transitive closure of random graphs."""

import numpy as np
import pytest

from jagslite.graph.arrays import Relation
from jagslite.graph.order import iterate_relations, sort_topologically
from jagslite.language import parse_text


@pytest.mark.parametrize("seed", range(40))
def test_recursive_names_include_every_name_on_a_cycle(seed):
    size = 8
    reads = np.random.default_rng(seed).random((size, size)) < 0.12
    lines = [
        f"x{child} <- 1" + "".join(f" + x{parent}" for parent in np.flatnonzero(row))
        for child, row in enumerate(reads)
    ]
    statements = parse_text("model {\n" + "\n".join(lines) + "\n}").model
    relations = [Relation(k, *pair) for k, pair in enumerate(iterate_relations(statements, ()))]
    order, recursive_names = sort_topologically({r.name: [r] for r in relations})

    closure = sum(np.linalg.matrix_power(1.0 * reads, k) for k in range(1, size + 1))
    expected = {f"x{k}" for k in np.flatnonzero(closure.diagonal())}
    assert expected <= recursive_names
    assert bool(expected) == bool(recursive_names)
    for child, parent in np.argwhere(reads):
        if f"x{parent}" not in expected:
            assert order.index(f"x{parent}") < order.index(f"x{child}")
