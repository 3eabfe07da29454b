"""A language model that answers prompts."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from random import Random
from typing import Any, Self, TypeAlias

from netkiln.errors import InputError, ModelError, UnsupportedError, in_file
from netkiln.files import PathLike
from netkiln.generate import hub
from netkiln.generate.compiling import Recipe
from netkiln.generate.folder import Folder
from netkiln.generate.network import Network
from netkiln.generate.sampling import Rules, Sampling, require_count
from netkiln.runtime.builds import Precision
from netkiln.runtime.memory import release_free_heap

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Generator:
    """It keeps the caches of its last answer, so a prompt that starts alike is read only from where it differs."""

    def __init__(
        self,
        source: PathLike,
        *,
        weight_bits: int | None = None,
        precision: Precision | None = None,
        variant: str | None = None,
        threads: int | None = None,
    ) -> None:
        """`source` is an exported folder, or "hf:OWNER/NAME". docs/generate.md explains the options."""
        if weight_bits not in (None, 4, 8):
            raise InputError(f"weights have 4 or 8 bits, not {weight_bits!r}")
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a model is a folder or hf:OWNER/NAME, not {type(source).__name__}")
        try:
            from netkiln.generate.text import Text

            is_remote = isinstance(source, str) and source.startswith(hub.PREFIX)
            path = hub.download(str(source), variant) if is_remote else Path(source)
        except ModuleNotFoundError as error:
            cause = f"generating text needs the module {error.name}; run pip install 'netkiln[generate]'"
            raise UnsupportedError(cause) from None
        folder = Folder(path, variant)
        self._name, self._text, self._context = str(path), Text(path), folder.context

        def special(name: str) -> list[int]:
            setting = f"{name}_id"
            return folder.generation.tokens(setting) or folder.model.tokens(setting) or self._text.token(name)

        self._sampling, self._rules = Sampling.read(folder.generation), Rules(folder.generation, special("eos_token"))
        self._first_token = special("bos_token")[:1]
        if folder.graphs.encoder is not None:
            self._first_token = special("decoder_start_token")[:1] or self._first_token
            if not self._first_token:
                raise ModelError('no config gives "decoder_start_token_id"', file=self._name)
        self._network = Network(folder, Recipe(weight_bits, precision, threads))
        release_free_heap()  # reading a tokenizer leaves as much garbage as the tokenizer itself takes

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, if its config says."""
        return self._context

    @property
    def has_chat_template(self) -> bool:
        return self._text.template is not None

    def encode(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """The tokens of a text or of a list of messages. A text is a user's message, unless it is `raw`."""
        if isinstance(prompt, str):
            if raw or not self.has_chat_template:
                return self._text.encode(prompt)
            return self._text.encode_chat([{"role": "user", "content": prompt}])
        items: list[Any] = list(prompt) if hasattr(prompt, "__iter__") and not isinstance(prompt, bytes) else [None]
        if all(isinstance(item, Integral) and 0 <= int(item) < 2**31 for item in items):
            return [int(item) for item in items]
        if all(isinstance(item, Mapping) and "role" in item for item in items):
            return self._text.encode_chat(items)
        raise InputError('a prompt is a text, a list of tokens, or a list of dicts with a "role" and a "content"')

    def tokens(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The answer, a token at a time and without its stop token. An option that is left out is the config's."""
        require_count("max_tokens", max_tokens)
        require_count("the seed", seed)
        sampling, given = self._sampling.changed(temperature, top_k, top_p), self.encode(prompt, raw=raw)
        if self.context is not None and len(given) > self.context:
            cause = f"the prompt has {len(given):,} tokens, but the model's context holds {self.context:,}"
            raise InputError(cause, file=self._name)
        source, start = (given, self._first_token) if self._network.has_encoder else ([], given or self._first_token)
        if not start or (self._network.has_encoder and not source):
            raise InputError("the prompt has no tokens")
        most = self._rules.most_new(len(start)) if max_tokens is None else max_tokens
        return self._answer(source, start, most, sampling, Random(None if seed is None else int(seed)))

    def text(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The answer, in pieces of text."""
        given = self.encode(prompt, raw=raw)
        tokens = self.tokens(given, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        return self._decode(tokens, given, raw)

    def _decode(self, answer: Iterable[int], prompt: list[int], raw: bool) -> Iterator[str]:
        goes_on = (raw or not self.has_chat_template) and not self._network.has_encoder
        return self._text.decode(answer, before=prompt if goes_on else [])

    def _answer(
        self, source: list[int], start: list[int], most: int | None, sampling: Sampling, random: Random
    ) -> Iterator[int]:
        tokens = list(start)
        for count in itertools.count(1) if most is None else range(1, most + 1):
            if self.context is not None and len(tokens) > self.context:
                warnings.warn(f"the answer ends early: the context of {self.context:,} tokens is full", stacklevel=2)
                return
            with in_file(self._name):
                logits = self._network.logits(tokens, source)
                self._rules.apply(logits, tokens, len(start), is_last=count == most)
                token = sampling.draw(logits, random)
            if token in self._rules.stop_tokens:
                return
            tokens.append(token)
            yield token

    def close(self) -> None:
        self._network.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
