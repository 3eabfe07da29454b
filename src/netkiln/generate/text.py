"""Goes between text and tokens, with a folder's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from netkiln.errors import Error, InputError, ModelError
from netkiln.generate.chat import ChatTemplate
from netkiln.generate.settings import Settings, read_text

_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Text:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        if not self._path.is_file():
            raise ModelError("there is no tokenizer.json; save the model's fast tokenizer here", file=str(folder))
        with self._reporting("this is not a tokenizer"):
            self._tokenizer = Tokenizer.from_file(str(self._path))
        # A saved tokenizer may cut or pad what it encodes, which would change a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = Settings.read(folder / "tokenizer_config.json") + Settings.read(folder / "special_tokens_map.json")
        self._special = {name: text for name in _SPECIAL if (text := _special_token(config, name)) is not None}
        self.template = self._template(folder, config)

    def _template(self, folder: Path, config: Settings) -> ChatTemplate | None:
        if (path := folder / "chat_template.jinja").exists():
            return ChatTemplate(read_text(path), self._special, path)
        if (source := config.get("chat_template")) is None:
            return None
        if isinstance(source, list):  # several, by name
            source = next((x.get("template") for x in source if isinstance(x, dict) and x.get("name") == "default"), 0)
        if not isinstance(source, str):
            raise config.error("chat_template", 'text, or a list with a template named "default"')
        return ChatTemplate(source, self._special, folder / "tokenizer_config.json")

    @contextmanager
    def _reporting(self, failure: str) -> Iterator[None]:
        try:
            yield
        except (Error, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the library raises plain Exceptions, and panics that are not even those
            raise ModelError(f"{failure}: {error}", file=str(self._path)) from None

    def token(self, name: str) -> list[int]:
        """The number of a special token such as "eos_token", if the tokenizer has it."""
        number = self._tokenizer.token_to_id(self._special[name]) if name in self._special else None
        return [] if number is None else [number]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the prompt is not valid Unicode") from None
        with self._reporting("it cannot encode the prompt"):
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if self.template is None:
            raise InputError("the model has no chat template, so it takes only a prompt", file=str(self._path.parent))
        return self.encode(self.template.render(messages), add_special_tokens=False)  # the template writes them

    def decode(self, tokens: Iterable[int], before: list[int]) -> Iterator[str]:
        """The text in pieces, as soon as each is whole. The tokens `before` decide whether it starts with a space."""
        stream = DecodeStream(before, skip_special_tokens=True)
        for token in tokens:
            with self._reporting("it cannot decode the answer"):
                piece = stream.step(self._tokenizer, token)
            if piece:
                yield piece


def _special_token(config: Settings, name: str) -> str | None:
    text = config.get(name)
    text = text.get("content") if isinstance(text, dict) else text
    if text is not None and not isinstance(text, str):
        raise config.error(name, "text")
    return text
