"""Depthwise convolutions and pools, with vectors across the channels."""
