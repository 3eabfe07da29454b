"""Turns messages into a prompt with the model's chat template. A template is a stranger's program."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from netkiln.errors import InputError, ModelError

_MOST_STEPS = 1_000_000  # turns of loops and calls, in one rendering
_MOST_LETTERS = 1 << 26
_MOST_BITS = 4096


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from Python's objects. This one also stops endless loops and huge products."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions: list[str | type[Extension]] = ["jinja2.ext.loopcontrols", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.steps = 0
        self.filters |= {"tojson": _to_json, "counted": self._counted}
        del self.globals["lipsum"]  # which writes any amount of text in one step
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}

    def template(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return self.from_string(tree)

    def _step(self) -> None:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise SecurityError(f"it takes more than {_MOST_STEPS:,} steps")

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        self._step()
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise SecurityError("it makes too large a number")
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sequence) and isinstance(count, int) and len(items) * count > _MOST_LETTERS:
                raise SecurityError("it makes too long a text")
        return super().call_binop(context, operator, left, right)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes the letters that HTML uses, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], path: Path) -> None:
        self._source, self._special_tokens, self._file = source, special_tokens, str(path)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation so far, up to where the assistant's next answer starts."""
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        pieces, letters = [], 0
        try:
            for piece in _Sandbox().template(self._source).generate(**self._special_tokens, **given):
                pieces.append(piece)
                if (letters := letters + len(piece)) > _MOST_LETTERS:
                    raise SecurityError("it makes too long a text")
        except InputError as error:
            error.file = self._file
            raise
        except Exception as error:  # a template can raise whatever Python can
            cause = str(error) or type(error).__name__
            raise ModelError(f"the chat template fails: {cause}", file=self._file) from None
        return "".join(pieces)
