"""Thresholds of the rules for sparse Gaussian fields, their scales and conjugate nodes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GaussianFieldConfig:
    # With fewer variables, NUTS can learn their correlations, and its plan is quicker to build.
    min_field_size: int = 20
    # NUTS needs long trajectories from this length of a sequence, or size of a lattice, on.
    min_dependent_size: int = 10
    # Coefficients of a collinear basis form a dense field, whose factorisation is cubic in this.
    max_basis_size: int = 300
    # A factorisation may cost this many evaluations of the density.
    max_factorization_cost_ratio: int = 200
    # A sum of this many elements becomes a constraint, so that the precision matrix stays sparse.
    min_long_sum_length: int = 32
    # Each constraint adds a triangular solve to every factorisation.
    max_constraint_count: int = 64

    # The design matrix of a shrinkage regression is stored densely, with at most this many
    # entries for each that is not 0.
    max_design_sparsity: int = 20
    # Its binary rows may have this many trials on average, as each trial costs an auxiliary draw.
    max_trials_per_row: int = 20
    # A global scale needs 10 to 25 sweeps for an independent draw, so an iteration makes several.
    # With binary data they share one draw of the auxiliary variables, and so gain less.
    normal_sweep_count: int = 3
    binary_sweep_count: int = 2
