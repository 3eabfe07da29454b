"""Finds the parts of an exported model, as Optimum, ONNX Runtime GenAI and Transformers.js lay them out."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from netkiln.errors import InputError, ModelError, in_file
from netkiln.generate.settings import Settings

_PLACES = ("", "onnx/")
_DECODERS = ("model", "decoder_model_merged", "decoder_with_past_model", "decoder_model")
"""In order of preference."""
_CONTEXTS = ("context_length", "max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "n_ctx")
"""The names that configs have for the most tokens that a model takes."""


class Graphs(NamedTuple):
    """The names of the ONNX files, from the folder."""

    decoder: str
    opening: str | None = None
    """The decoder for a sequence's first run, if that has a file of its own."""
    encoder: str | None = None


def choose_graphs(names: Collection[str], variant: str | None) -> Graphs:
    """Those of these files that generation runs. A variant such as "q4" picks `model_q4.onnx` and its like."""
    ending = f"_{variant}.onnx" if variant else ".onnx"
    for place in _PLACES:
        found = {stem: name for stem in (*_DECODERS, "encoder_model") if (name := place + stem + ending) in names}
        if (stem := next((stem for stem in _DECODERS if stem in found), None)) is None:
            continue
        if stem != "decoder_with_past_model":
            return Graphs(found[stem], None, found.get("encoder_model"))
        if "decoder_model" not in found:
            raise ModelError(f"{found[stem]} needs {place}decoder_model{ending} beside it, for the first token")
        return Graphs(found[stem], found["decoder_model"], found.get("encoder_model"))
    others = sorted(name for name in names if name.endswith(".onnx") and name[: name.rfind("/") + 1] in _PLACES)
    if len(others) == 1 and not variant and "encoder" not in others[0]:
        return Graphs(others[0])
    wanted = f"there is no model{ending}, decoder_model_merged{ending} or decoder_model{ending}"
    if others:
        raise ModelError(f"{wanted}; the ONNX files are {', '.join(others)}")
    raise ModelError(f"{wanted}; export the model to ONNX first, as `optimum-cli export onnx` does")


class Folder:
    def __init__(self, path: Path, variant: str | None) -> None:
        if not path.is_dir():
            hint = "give the folder that holds it" if path.exists() else "a Hugging Face repository is hf:OWNER/NAME"
            raise InputError(f"this is not a folder; {hint}", file=str(path))
        self.path = path
        config, genai = (Settings.read(path / name) for name in ("config.json", "genai_config.json"))
        if not (config or genai):
            raise ModelError("there is no config.json or genai_config.json", file=str(path))
        self.model = genai.section("model") + config + config.section("text_config")
        """The architecture's sizes and special tokens."""
        self.generation = self._generation(config, genai)
        self.graphs = self._graphs(genai, variant)

    def _generation(self, config: Settings, genai: Settings) -> Settings:
        own = genai.section("search") + genai.section("model") + Settings.read(self.path / "generation_config.json")
        return own or config  # which held these settings before they had a file of their own

    def _graphs(self, genai: Settings, variant: str | None) -> Graphs:
        named = genai.section("model").section("decoder").file("filename")
        if named is not None and not variant:
            return Graphs(str(named.relative_to(self.path)))
        names = [place + file.name for place in _PLACES for file in (self.path / place).glob("*.onnx")]
        with in_file(self.path):
            graphs = choose_graphs(names, variant)
            if self.model.flag("is_encoder_decoder") and graphs.encoder is None:
                raise ModelError(f"the config describes an encoder, but no encoder_model lies beside {graphs.decoder}")
        return graphs

    @property
    def context(self) -> int | None:
        return next(filter(None, map(self.model.count, _CONTEXTS)), None)
