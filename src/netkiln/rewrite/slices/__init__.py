"""Moves a narrow slice up through the layers before it, so that they compute only the part that is kept."""

from netkiln.rewrite.slices.moving import move_slices_up

__all__ = ["move_slices_up"]
