"""Chooses each token from the logits, as a generation config and the caller's options ask."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from numbers import Integral, Real
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from netkiln.errors import InputError, ModelError
from netkiln.generate.settings import Settings
from netkiln.runtime.arrays import Array

if TYPE_CHECKING:
    from random import Random

_DEFAULT_TOP_K = 50  # as in transformers, whose configs leave it out
_IGNORED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_decoder_ids": None,
    "sequence_bias": None,
    "stop_strings": None,
}
"""The settings that change what transformers writes but that are not followed here, with their neutral values."""


class Sampling(NamedTuple):
    """The draw of one token."""

    is_random: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def read(cls, config: Settings) -> Self:
        top_k, temperature = config.count("top_k"), config.number("temperature", 1)
        top_p, min_p = config.number("top_p", 1, most=1), config.number("min_p", 0, most=1)
        return cls(config.flag("do_sample"), temperature, _DEFAULT_TOP_K if top_k is None else top_k, top_p, min_p)

    def changed(self, temperature: float | None, top_k: int | None, top_p: float | None) -> Self:
        """With the caller's options, any of which turns sampling on."""
        if temperature is not None and not (isinstance(temperature, Real) and 0 <= temperature < np.inf):
            raise InputError(f"the temperature must be a number, 0 or more, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 <= top_p <= 1):
            raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
        require_count("top_k", top_k)
        if (temperature, top_k, top_p) == (None, None, None):
            return self
        # A config may spell "greedy" as top_k=1, which must not undo the caller's wish to sample.
        usual_top_k = self.top_k if self.is_random or self.top_k != 1 else _DEFAULT_TOP_K
        return self._replace(
            is_random=True,
            temperature=self.temperature if temperature is None else float(temperature),
            top_k=usual_top_k if top_k is None else int(top_k),
            top_p=self.top_p if top_p is None else float(top_p),
        )

    def draw(self, logits: Array, random: Random) -> int:
        best = int(logits.argmax())  # a NaN wins, if there is one
        if not np.isfinite(logits[best]):
            raise ModelError(f"no token can be chosen, since the greatest logit is {logits[best]}")
        if not self.is_random or self.temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        if self.top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:  # keep the fewest of the likeliest tokens that reach that share
            totals = weights.cumsum()
            weights[np.searchsorted(totals, self.top_p * totals[-1]) + 1 :] = 0
        weights[weights < self.min_p] = 0  # the likeliest token's weight is 1
        totals = weights.cumsum()
        return int(tokens[np.searchsorted(totals, random.random() * totals[-1], side="right")])


class Rules:
    """What a generation config says of an answer's length, and of the tokens that it may have."""

    def __init__(self, config: Settings, stop_tokens: Collection[int]) -> None:
        self.stop_tokens = frozenset(stop_tokens)
        self._most_new, self._most = config.count("max_new_tokens"), config.count("max_length")
        self._least_new, self._least = config.count("min_new_tokens"), config.count("min_length") or 0
        self._penalty = config.number("repetition_penalty", 1, least=1e-6)
        self._ngram = config.count("no_repeat_ngram_size") or 0
        self._never, self._not_first = config.tokens("suppress_tokens"), config.tokens("begin_suppress_tokens")
        self._banned = config.sequences("bad_words_ids")
        self._first, self._last = config.tokens("forced_bos_token_id"), config.tokens("forced_eos_token_id")
        if ignored := [name for name, neutral in _IGNORED.items() if config.get(name, neutral) != neutral]:
            warnings.warn(f"netkiln does not follow the generation config's {', '.join(ignored)}", stacklevel=1)

    def most_new(self, start: int) -> int | None:
        """The most tokens in an answer that follows so many."""
        if self._most_new is not None or self._most is None:
            return self._most_new
        if start >= self._most:
            limit = f"the generation config's max_length is {self._most:,}"
            raise InputError(f"the prompt has {start:,} tokens, but {limit}; give max_tokens to go past it")
        return self._most - start

    def apply(self, logits: Array, tokens: list[int], start: int, is_last: bool) -> None:
        """Change the logits of the token after these, of which the first `start` were given."""

        def known(some: Collection[int]) -> list[int]:
            return [token for token in some if token < len(logits)]

        if self._penalty != 1:
            earlier = logits[used := known(set(tokens))]
            logits[used] = np.where(earlier < 0, earlier * self._penalty, earlier / self._penalty)
        logits[known(self._forbidden(tokens, start))] = -np.inf
        forced = self._last if is_last and self._last else self._first if len(tokens) == 1 else []
        if forced:
            logits[:] = -np.inf
            logits[known(forced)] = 0

    def _forbidden(self, tokens: list[int], start: int) -> list[int]:
        forbidden = [*self._never, *(self._not_first if len(tokens) == start else ())]
        if len(tokens) < (self._least if self._least_new is None else start + self._least_new):
            forbidden += self.stop_tokens
        earlier = (tokens[at : at + self._ngram] for at in range(len(tokens) - self._ngram + 1)) if self._ngram else ()
        for *beginning, end in (*self._banned, *earlier):
            if not beginning or tokens[-len(beginning) :] == beginning:
                forbidden.append(end)
        return forbidden


def require_count(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}")
