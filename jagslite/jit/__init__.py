"""Compilation and caching of native functions, and their pointers, random streams and maths."""
