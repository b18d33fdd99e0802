"""The limits of the estimators. A cost counts the operands that are read, and never seconds."""

DRAW_COUNT = 4000  # posterior draws in the first round, over all chains
MIN_DRAW_COUNT = 400
MAX_DRAW_COUNT = 256_000
MAX_STORED_VALUE_COUNT = 20_000_000  # draws times variables, in one array
WARMUP_ITERATION_COUNT = 1000
CHAIN_COUNT = 4

MAX_STAGE_COST = 1e10  # of one stage of an estimator, which then takes some seconds
# Tempering a larger density takes minutes, so it is used only if there is no other estimate.
MAX_TEMPERED_OPERAND_COUNT = 20_000
EVALUATIONS_PER_TRANSITION = 40  # of the density, as is typical of NUTS

MAX_RHAT = 1.1  # above this, more draws are made
MAX_FINAL_RHAT = 1.3  # above this in those draws, the chains are taken to be in different modes
MAX_RELIABLE_MCSE = 0.1  # above this, another estimator is tried too
