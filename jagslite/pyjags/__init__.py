"""pyjags's interface on jagslite's samplers: `from jagslite import pyjags`.

Draws have the shape (*node dimensions, draws, chains), and a scalar has one dimension of 1.
"""

from jagslite.pyjags import console
from jagslite.pyjags.arviz import compare, from_pyjags, loo, summary
from jagslite.pyjags.chain_utilities import (
    discard_burn_in_samples,
    extract_final_iteration_from_samples_for_initialization,
    merge_consecutive_chains,
    merge_parallel_chains,
)
from jagslite.pyjags.convergence import (
    EffectiveSampleSizeAndRHatCriterion,
    EffectiveSampleSizeCriterion,
    RHatDeviationCriterion,
    SamplingState,
)
from jagslite.pyjags.dic import DIC, DiffDIC, dic_samples
from jagslite.pyjags.incremental_sampling import sample_until
from jagslite.pyjags.io import load_samples_dictionary_from_file, save_samples_dictionary_to_file
from jagslite.pyjags.model import Model, check_model
from jagslite.pyjags.modules import (
    get_modules_dir,
    list_modules,
    load_module,
    set_modules_dir,
    unload_module,
    version,
    version_info,
)

__all__ = [
    "DIC",
    "DiffDIC",
    "EffectiveSampleSizeAndRHatCriterion",
    "EffectiveSampleSizeCriterion",
    "Model",
    "RHatDeviationCriterion",
    "SamplingState",
    "check_model",
    "compare",
    "console",
    "dic_samples",
    "discard_burn_in_samples",
    "extract_final_iteration_from_samples_for_initialization",
    "from_pyjags",
    "get_modules_dir",
    "list_modules",
    "load_module",
    "load_samples_dictionary_from_file",
    "loo",
    "merge_consecutive_chains",
    "merge_parallel_chains",
    "sample_until",
    "save_samples_dictionary_to_file",
    "set_modules_dir",
    "summary",
    "unload_module",
    "version",
    "version_info",
]
