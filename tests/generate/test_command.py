import io
import json
import shutil
from fnmatch import fnmatch

import huggingface_hub.constants
import pytest
from support.commands import command
from support.language_models import greedy
from support.processes import output_of, start_python
from tokenizers import Tokenizer

from netkiln.cli.generate import _harmless
from netkiln.generate import Generator


def test_a_conversation(pristine, monkeypatch):
    tokenizer, history, expected = Tokenizer.from_file(str(pristine / "tokenizer.json")), "<system>Be brief<end>", ""
    tokenizer.no_truncation()
    for turn in ("Hello", "Why?"):
        history += f"<user>{turn}<end><assistant>"
        answer = tokenizer.decode(greedy(tokenizer.encode(history).ids, 5)).rstrip("\N{REPLACEMENT CHARACTER}")
        history, expected = f"{history}{answer}<end>", f"{expected}{_harmless(answer)}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nWhy?\n"))
    assert command("generate", pristine, "--system", "Be brief", "--max-tokens", 5) == expected


def test_an_answer_cannot_drive_the_terminal():
    assert _harmless("a\x1b[2J\x9b\r\tb\xa0\n") == "a\\x1b[2J\\x9b\\r\tb\xa0\n"


def test_weights_are_quantised_once_and_a_warm_start_imports_no_compiler(pristine, tmp_path):
    script = f"""
import json, sys, netkiln.cli
try:
    netkiln.cli.main(["generate", {str(pristine)!r}, "Hello", "--raw", "--json", "--weight-bits", "8"])
except SystemExit:
    print(json.dumps(list(sys.modules)))"""
    cold, warm = (output_of(start_python(script, NETKILN_CACHE_DIR=tmp_path)).splitlines() for _ in range(2))
    assert json.loads(cold[0])["tokens"] == json.loads(warm[0])["tokens"]
    assert json.loads(warm[0])["tokens"][:1] == greedy(Generator(pristine).encode("Hello", raw=True), 1)
    assert "netkiln.quantize" in json.loads(cold[1])
    assert not {"netkiln.quantize", "netkiln.ir", "onnx", "huggingface_hub"} & set(json.loads(warm[1]))


def test_a_missing_extra_is_named(pristine):
    script = f"""
import sys, netkiln.generate
sys.modules["tokenizers"] = None
try:
    netkiln.generate.Generator({str(pristine)!r})
except netkiln.Error as error:
    print(error)"""
    assert "pip install 'netkiln[generate]'" in output_of(start_python(script))


@pytest.fixture
def repository(pristine, tmp_path, monkeypatch):
    """Stands in for the hub. It is the folder that downloads go to."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    files = {f"cpu/{file.name}": file for file in pristine.iterdir()}
    others = ("cpu/model.onnx_data", "cpu/model_q4.onnx", "cpu/model.safetensors", "config.json")
    files |= dict.fromkeys(others, pristine / "config.json")

    def download(name, allow_patterns=(), local_files_only=False):
        assert name == "owner/name" and huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
        if local_files_only and not (allow_patterns and (tmp_path / "cpu").exists()):
            raise FileNotFoundError
        (tmp_path / "cpu").mkdir(exist_ok=True)
        for path, file in files.items():
            if any(fnmatch(path, pattern) for pattern in allow_patterns):
                shutil.copy(file, tmp_path / path)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: list(files))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path


def test_only_the_files_that_run_are_downloaded_and_then_serve_offline(repository, pristine, monkeypatch):
    def unreachable(name):
        raise OSError("no route")

    expected = command("generate", pristine, "Hello")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub, "list_repo_files", unreachable)
        assert "cannot be downloaded: no route" in command("generate", "hf:owner/name/cpu", "Hello", status=1)
    assert command("generate", "hf:owner/name/cpu", "Hello") == expected
    fetched = {file.name for file in repository.rglob("*.*")}
    assert fetched == {"model.onnx_data", *(file.name for file in pristine.iterdir())}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert command("generate", "hf:owner/name/cpu", "Hello") == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:owner/name", "export the model to ONNX first"),
        ("hf:name", "not of the form hf:OWNER/NAME"),
        ("hf:owner/name/../..", "not of the form hf:OWNER/NAME"),
        ("owner/name", "this is not a folder"),
    ],
)
def test_a_source_that_is_no_model(source, message, repository):
    assert message in command("generate", source, "Hello", status=1)
