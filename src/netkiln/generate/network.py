"""Runs a language model's graphs: from tokens to the logits of the next one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from netkiln import forks
from netkiln.errors import ModelError, UnsupportedError
from netkiln.generate.compiling import Recipe
from netkiln.generate.folder import Folder
from netkiln.runtime.arrays import Array
from netkiln.runtime.builds import Port
from netkiln.runtime.model import Model
from netkiln.runtime.stateful import StatefulModel

_MOST_AT_ONCE = 512  # tokens; a longer prompt goes in pieces, which bounds the memory and costs no speed

_INPUTS: dict[str, Callable[[list[int], int], Any]] = {
    "input_ids": lambda new, past: [new],
    "attention_mask": lambda new, past: np.ones((1, past + len(new)), bool),
    "position_ids": lambda new, past: np.arange(past, past + len(new))[None],
    "cache_position": lambda new, past: np.arange(past, past + len(new)),
    "num_logits_to_keep": lambda new, past: 1,
    "logits_to_keep": lambda new, past: 1,
}
"""The inputs that exporters give a language model, from the new tokens and the count of those before them."""
_FROM_THE_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")


class Network:
    """It remembers the tokens that its caches hold, and runs only those that follow the part in common."""

    def __init__(self, folder: Folder, recipe: Recipe) -> None:
        graphs, self._running = folder.graphs, forks.Lock()
        self._encoder = None
        if graphs.encoder is not None:
            self._encoder = recipe.compile(folder.path / graphs.encoder)
            _check_ports(self._encoder, "last_hidden_state", str(folder.path / graphs.encoder))

        path = folder.path / graphs.decoder
        model, opening = recipe.compile(path, keeps_state=True), None
        if graphs.opening is not None:
            opening = recipe.compile(folder.path / graphs.opening)
        elif model._interface.is_merged:
            opening = recipe.compile(path, keeps_state=True, opening=True)
        self._decoder = StatefulModel(model, opening=opening)
        _check_ports(self._decoder, "logits", str(path), _FROM_THE_ENCODER if self._encoder else ())
        self._has_caches = bool(model._interface.state)
        # A decoder that is only for later runs may have been traced with one token, and so with no causal mask.
        self._steps_singly = opening is not None

        self._seen: list[int] = []
        self._source: list[int] | None = None
        self._encoded: dict[str, Array] = {}

    @property
    def has_encoder(self) -> bool:
        return self._encoder is not None

    def logits(self, tokens: list[int], source: list[int]) -> Array:
        """Those of the token after these. `source` is for the encoder, if there is one."""
        with self._running:
            seen, self._seen = self._seen, []  # so that an interrupted run leaves nothing to be trusted
            if self._encoder is not None and source != self._source:
                seen, self._source = [], None
                self._encoded, self._source = _encode(self._encoder, source), list(source)
            past = self._rewind(seen, tokens)
            while past < len(tokens):
                new = tokens[past : past + self._piece(past, len(tokens))]
                encoded = {name: x for name, x in self._encoded.items() if name in self._decoder.inputs}
                outputs = self._decoder.run(_inputs(self._decoder.inputs, new, past, encoded))
                past += len(new)
            self._seen = list(tokens) if self._has_caches else []
        logits = outputs["logits"]
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-1], np.float32)

    def _rewind(self, seen: list[int], tokens: list[int]) -> int:
        """Cut the caches back to the tokens that they share with these, and give that count."""
        common = _common_length(seen, tokens[:-1])  # the last token is always run, for its logits
        if self._steps_singly and len(tokens) - common > max(common // 8, 1):
            common = 0  # reading them all at once is quicker than so many steps
        if common and common == len(seen):
            return common
        # A recurrent state cannot go back, nor can a cache that has dropped its oldest tokens.
        if common and self._decoder.length == len(seen):
            self._decoder.truncate(common)
            return common
        self._decoder.reset()
        return 0

    def _piece(self, past: int, total: int) -> int:
        """How many tokens the next run takes."""
        if not self._has_caches:
            return total
        if self._steps_singly:
            return 1 if past else total
        takes_one_token = (self._decoder.inputs["input_ids"].shape or ())[-1:] == (1,)
        return 1 if takes_one_token else _MOST_AT_ONCE

    def close(self) -> None:
        self._decoder.close()
        if self._encoder is not None:
            self._encoder.close()


def _encode(encoder: Model, source: list[int]) -> dict[str, Array]:
    hidden = encoder.run(_inputs(encoder.inputs, source, 0, {}))["last_hidden_state"]
    return {"encoder_hidden_states": hidden, "encoder_attention_mask": np.ones((1, len(source)), bool)}


def _inputs(ports: Mapping[str, Port], new: list[int], past: int, others: Mapping[str, Array]) -> dict[str, Array]:
    given = {name: make(new, past) for name, make in _INPUTS.items() if name in ports} | dict(others)
    return {name: np.asarray(x, ports[name].dtype) for name, x in given.items()}


def _check_ports(model: Model | StatefulModel, output: str, file: str, others: tuple[str, ...] = ()) -> None:
    if unknown := [name for name in model.inputs if name not in _INPUTS and name not in others]:
        raise UnsupportedError(f'generation from text has no value for the input "{unknown[0]}"', file=file)
    if "input_ids" not in model.inputs or output not in model.outputs:
        raise ModelError(f'a language model needs the input "input_ids" and the output "{output}"', file=file)


def _common_length(a: list[int], b: list[int]) -> int:
    if a == b:  # as at every step but an answer's first
        return len(a)
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
