"""Turns pictures and sounds in files into the arrays that a model's input takes."""

from netkiln.media.files import MEDIA_SUFFIXES, data_files, is_media, read_media, with_config_from
from netkiln.media.preprocessing import Preprocessing, Target

__all__ = ["MEDIA_SUFFIXES", "Preprocessing", "Target", "data_files", "is_media", "read_media", "with_config_from"]
