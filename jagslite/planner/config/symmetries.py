"""Thresholds of tempering, and of the rules for moves across symmetries of the posterior."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SymmetryConfig:
    # Tempering needs about two replicas for each unit of the communication barrier, which grows as
    # the square root of the number of latent variables. The maximum bounds time and memory.
    min_replica_count: int = 8
    replicas_per_root_size: float = 4.0
    max_replica_count: int = 48
    # A state from the reference reaches the posterior once in 10 to 30 scans. This must be even.
    scans_per_iteration: int = 4
    # The schedule is fixed from here on, so that the kernels adapt to their final targets.
    last_schedule_iteration: int = 400

    # Each proposed sign switch evaluates the density, so many would cost more than the samplers.
    max_proposed_sign_count: int = 32

    # With fewer variables or operands, the mass matrix or repeated sweeps cover the directions that
    # joint shifts and scalings would, in less time than it takes to build those moves.
    min_invariance_variable_count: int = 30
    min_invariance_operand_count: int = 15_000
    # A move must leave more than this fraction of the predictors that it reads unchanged.
    min_invariant_fraction: float = 0.6
    # Shears are sought between all pairs of columns, and each move is a program of its own.
    max_column_count: int = 24
    max_invariance_move_count: int = 40
    max_centered_scale_count: int = 12
    # Given fewer effects than this, their scale moves far enough by itself.
    min_interwoven_effect_count: int = 12
    # A precision matrix needs a program for each column, and a slice step for each element.
    max_interwoven_vector_length: int = 4
    # With fewer variables, repeating exact updates costs less than building that move.
    min_interwoven_exact_variable_count: int = 100

    # The joint search for modes suffices for a bilinear predictor with fewer variables.
    min_bilinear_variable_count: int = 16
    # In a table of products, each factor has at least this many partners.
    min_bilinear_partner_count: int = 3
    # More scales of the responses than this are held fixed in the search for a start, since the
    # products could fit one scale's responses exactly.
    max_optimized_scale_count: int = 2
