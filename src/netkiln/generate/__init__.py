"""Text generation from an exported language model, whatever its architecture."""

from netkiln.generate.generator import Generator

__all__ = ["Generator"]
