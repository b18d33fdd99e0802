"""Thresholds of the rule that fuses the rows of a finite mixture."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MixtureConfig:
    # With fewer distinct rows, the analysis takes longer than it saves.
    min_row_count: int = 300
    # Instructions times rows, for each operand of the unfused sums. Columns of zeros count too.
    max_cost_ratio: float = 2.0
