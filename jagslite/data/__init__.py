"""Conversion of mappings, data frames and files to named arrays."""

from jagslite.data.dataset import Dataset
from jagslite.data.dump import write_dump
from jagslite.data.sources import Source, load

__all__ = ["Dataset", "Source", "load", "write_dump"]
