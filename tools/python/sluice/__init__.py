"""Sluice from Python, over its C API."""

from ._library import Error, InvalidError, rank, ranks
from .generator import Generator
from .program import Program
from .pytorch import compile, export

__all__ = ["Error", "Generator", "InvalidError", "Program", "compile", "export", "rank", "ranks"]
