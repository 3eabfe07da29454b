"""Decides what is computed together and what is stored, and yields kernels as plain data. It knows no device.

docs/architecture.md has a glossary of the words used here and in the back ends.
"""
