"""Microkernels: the innermost loop of every product, with a class for each way to multiply."""
