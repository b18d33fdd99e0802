"""The public interface to sampling: `Model` step by step, and `sample` and `resume` in one call."""

from jagslite.model.functions import resume, sample
from jagslite.model.model_class import Model, Source

__all__ = ["Model", "Source", "resume", "sample"]
