"""The exception of pyjags's interface."""

from jagslite.errors import Error

JagsError = Error
