"""A pattern engine, and the rules that recognise and simplify what exporters spell out."""

from netkiln.rewrite import (
    activations,
    algebra,
    attention,
    layouts,
    loops,
    norms,
    products,
    quantized,
    requantizing,
    slices,
)
from netkiln.rewrite.engine import RULES, firings, readers, rewrite, rule
from netkiln.rewrite.patterns import both, either

__all__ = [
    "RULES",
    "activations",
    "algebra",
    "attention",
    "both",
    "either",
    "firings",
    "layouts",
    "loops",
    "norms",
    "products",
    "quantized",
    "readers",
    "requantizing",
    "rewrite",
    "rule",
    "slices",
]
