"""Convolutions and pools with vectors along the pixels."""
