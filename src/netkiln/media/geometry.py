"""Works out the size to which a picture is resized, and the frame that is then cut from it or put round it."""

from __future__ import annotations

from typing import NamedTuple

from netkiln.media.config import Config, Size
from netkiln.media.preprocessing import Resize

_WARPED_FROM = 384
"""From this size up, the processors that have a `crop_pct` stretch a picture and do not crop it."""


class Extent(NamedTuple):
    height: int
    width: int

    def times(self, ratio: float) -> Extent:
        return Extent(max(round(self.height * ratio), 1), max(round(self.width * ratio), 1))


class Geometry(NamedTuple):
    resized: Extent
    frame: Extent
    """It is centred on the resized picture, and black where that does not reach."""


def fitted(own: Extent, height: int | None, width: int | None, resize: Resize) -> Geometry:
    """For an input of this height and width. Where only one is fixed, the picture keeps its proportions."""
    if height is None or width is None:
        ratio = height / own.height if height else width / own.width if width else 1
        return Geometry(own.times(ratio), own.times(ratio))
    frame, ratios = Extent(height, width), (height / own.height, width / own.width)
    if resize == "stretch":
        return Geometry(frame, frame)
    return Geometry(own.times(max(ratios) if resize == "crop" else min(ratios)), frame)


def configured(own: Extent, config: Config) -> Geometry | None:
    """What the config's own processor does, or None if it gives no size."""
    crop = None if config.do_center_crop is False else _exact(config.crop_size)
    size = None if config.do_resize is False else config.size
    if size is None:
        return crop and Geometry(own, crop)
    if isinstance(size, int):  # older files give one number, whose meaning depends on the other steps
        keeps_proportions = crop or config.crop_pct or config.max_size
        size = Size(shortest_edge=size) if keeps_proportions else Size(height=size, width=size)
    if exact := _exact(size):
        resized = exact
    elif config.crop_pct and size.shortest_edge:
        crop = Extent(size.shortest_edge, size.shortest_edge)
        is_warped = size.shortest_edge >= _WARPED_FROM
        resized = crop if is_warped else _with_short_edge(own, int(size.shortest_edge / config.crop_pct))
    else:
        resized = _with_short_edge(own, size.shortest_edge) if size.shortest_edge else own
        longest = size.longest_edge or config.max_size
        if longest and (max(resized) > longest or not size.shortest_edge):
            resized = own.times(longest / max(own))
    if step := config.size_divisor:
        resized = Extent(*(max(side // step, 1) * step for side in resized))
    return Geometry(resized, crop or resized)


def _exact(size: Size | int | None) -> Extent | None:
    if isinstance(size, int):
        return Extent(size, size)
    return Extent(size.height, size.width) if size and size.height and size.width else None


def _with_short_edge(own: Extent, edge: int) -> Extent:
    """The long edge is rounded down, as the models' own processors round it."""
    return Extent(*(side * edge // min(own) for side in own))
