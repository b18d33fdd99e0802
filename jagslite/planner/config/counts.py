"""Thresholds of the rules for latent counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CountConfig:
    # Each round of thinning examines every factor, so a long sequence is collapsed only in part.
    max_thinning_round_count: int = 100

    # The directions of linked counts are found in Python, node by node.
    max_analyzed_operand_count: int = 1_000_000
    # Each colour class of directions has its own program.
    max_move_class_count: int = 500
    # A guided walk needs several proposals to gain from its direction, and one evaluation to start.
    proposal_count: int = 3
    # Sweeps are correlated, so an iteration has as many as this cost allows, up to this number.
    max_sweep_cost: int = 80_000
    max_sweep_count: int = 6

    # Thinned counts with this total determine their mean to 6%, a ridge on which NUTS is slow.
    min_ridge_total: int = 300
    # Moving the counts with the rates needs a dense Hessian of the counts in each warm-up window.
    max_shifted_count: int = 1000
    # A new simulation of more counts than this is almost never accepted.
    max_simulated_count: int = 100
    # This many counts determine random effects far more closely than the data do, so an iteration
    # alternates several times between the counts and NUTS.
    min_alternated_count: int = 100
    alternation_count: int = 6
    # The warm-up iterations that lower the counts. They end with the second adaptation window.
    descent_iteration_count: int = 25
