import numpy as np
import pytest

from jagslite.mcmc import component_proposals


def compute_moments(weights, means, precisions, *_):
    return [weights.sum(), weights @ means, weights @ (means**2 + 1 / precisions)]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("has_shared_precision", [False, True])
def test_transfer_keeps_moments_and_returns_its_jacobian(seed, has_shared_precision):
    rng = np.random.default_rng(seed)
    proposal = component_proposals.allocate_proposal(2, has_shared_precision, has_sticks=False)
    size = 2 if has_shared_precision else 3
    start, step = rng.uniform(0.5, 1.5, (size, 2)), rng.normal(0, 0.1, 3)

    def transfer(values):
        proposal.current.precisions[:] = proposal.proposed.precisions[:] = 1.0
        for k in range(size):
            proposal.current[k][:] = proposal.proposed[k][:] = values[k]
            first = values[k, 0]
            proposal.proposed[k][0] = first + step[k] if k == 1 else first * np.exp(step[k])
        jacobian = component_proposals._restore_moments(proposal, 0, 1)
        return np.ravel(proposal.proposed[:size]), jacobian

    end, jacobian = transfer(start)
    expected = compute_moments(*proposal.current)[:size]
    np.testing.assert_allclose(compute_moments(*proposal.proposed)[:size], expected)
    offsets = 1e-7 * np.eye(start.size).reshape(-1, size, 2)
    derivatives = [(transfer(start + offset)[0] - end) / 1e-7 for offset in offsets]
    assert jacobian == pytest.approx(np.linalg.det(derivatives), rel=1e-4)
