"""The `generate` command: one answer, or a conversation."""

import json as json_text
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from netkiln.cli import options as shared
from netkiln.cli.terminal import printable
from netkiln.errors import InputError
from netkiln.runtime.builds import Precision

if TYPE_CHECKING:
    from netkiln.generate import Generator

_Source = Annotated[
    str, typer.Argument(metavar="FOLDER", help="An exported model, or hf:OWNER/NAME.", show_default=False)
]
_Prompt = Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Without one, each line of input is a turn.")]


def generate(
    folder: _Source,
    prompt: _Prompt = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message to start with.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Go on from the prompt, with no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=0, help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Draw from so many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Draw from those that make this share.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None,
    weight_bits: Annotated[int | None, typer.Option(help="Quantise the weights to 4 or 8 bits, once.")] = None,
    precision: Annotated[Precision | None, typer.Option(help="By default int8 for quantised weights.")] = None,
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Such as q4, for model_q4.onnx.")] = None,
    threads: shared.Threads = None,
    json: Annotated[bool, typer.Option("--json", help="Print each answer as one line of JSON.")] = False,
) -> None:
    """Answer a prompt with a language model, or hold a conversation."""
    from netkiln.generate import Generator

    if raw and system is not None:
        raise typer.BadParameter("it needs the chat template, which --raw turns off", param_hint="--system")
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    with Generator(folder, weight_bits=weight_bits, precision=precision, variant=variant, threads=threads) as model:
        if system is not None and not model.has_chat_template:
            raise InputError("--system needs a chat template, and the model has none", file=folder)
        is_chat = model.has_chat_template and not raw
        messages = [] if system is None else [{"role": "system", "content": system}]
        for turn in _turns() if prompt is None else [prompt]:
            asked = [*messages, {"role": "user", "content": turn}]
            answer = (_report if json else _stream)(model, asked if is_chat else turn, {**options, "raw": not is_chat})
            messages = [*asked, {"role": "assistant", "content": answer}]


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise InputError(f"the input is not text in {sys.stdin.encoding}") from None
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _stream(model: "Generator", prompt: Any, options: dict[str, Any]) -> str:
    answer = ""
    for piece in model.text(prompt, **options):
        answer += piece
        print(_harmless(piece), end="", flush=True)
    print(flush=True)
    return answer


def _harmless(text: str) -> str:
    """A model's words must not drive the terminal. Tabs, and the joiners and spaces of other scripts, are text."""
    shown = "".join(printable(x) if unicodedata.category(x) == "Cc" and x != "\t" else x for x in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _report(model: "Generator", prompt: Any, options: dict[str, Any]) -> str:
    given, tokens, times = model.encode(prompt, raw=options["raw"]), [], [time.perf_counter()]
    for token in model.tokens(given, **options):
        tokens.append(token)
        times.append(time.perf_counter())
    answer = "".join(model._decode(tokens, given, options["raw"]))
    report = {
        "text": answer,
        "tokens": tokens,
        "prompt_tokens": len(given),
        "seconds_to_first_token": times[1] - times[0] if tokens else None,
        "tokens_per_second": (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
    }
    print(json_text.dumps(report), flush=True)
    return answer
