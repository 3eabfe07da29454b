"""Proves from the graph which keys a mask of attention leaves to each query, so that the mask is never stored."""
