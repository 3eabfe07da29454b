"""Winograd's convolution, which trades multiplications for additions and larger weights."""
