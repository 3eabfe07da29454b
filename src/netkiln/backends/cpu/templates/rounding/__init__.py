"""Rounds rows to 8 bits in blocks, for products by 4- or 8-bit weights."""
