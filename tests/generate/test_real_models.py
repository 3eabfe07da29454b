"""Greedy tokens equal those of transformers, on Optimum's exports of published models.

Optimum needs an older transformers than the other tests, so NETKILN_OPTIMUM_PYTHON names a Python that has it.
"""

import os
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from netkiln.generate import Generator

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

EXAMPLE = Path(__file__).parents[2] / "examples/transcribe.py"
PROMPTS = [
    "Why is the sky blue?",
    "Translate to German: The old house is wonderful, but it's cold.",
    "Café 日本 🙂 and",
]
MOST = 48


def exported(repository, task, folder):
    if not (python := os.environ.get("NETKILN_OPTIMUM_PYTHON")):
        pytest.skip("NETKILN_OPTIMUM_PYTHON is not set")
    script = "import sys, optimum.exporters.onnx as x; x.main_export(*sys.argv[1:], do_validation=False)"
    subprocess.run([python, "-E", "-c", script, repository, folder, f"{task}-with-past"], check=True)
    return folder


@pytest.mark.parametrize(
    ("repository", "task"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation"),
        ("openai-community/gpt2", "text-generation"),
        ("google/flan-t5-small", "text2text-generation"),
    ],
)
def test_greedy_answers(repository, task, tmp_path):
    import transformers

    ours = Generator(exported(repository, task, tmp_path))
    kind = transformers.AutoModelForCausalLM if task == "text-generation" else transformers.AutoModelForSeq2SeqLM
    theirs = kind.from_pretrained(repository, dtype="float32")
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(repository), []
    for prompt in PROMPTS:
        messages.append({"role": "user", "content": prompt})
        if tokenizer.chat_template:
            asked, inputs = (
                messages,
                tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"),
            )
        else:
            asked, inputs = prompt, tokenizer(prompt, return_tensors="pt")
        assert ours.encode(asked) == inputs["input_ids"][0].tolist()
        start = 1 if theirs.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        expected = theirs.generate(**inputs, max_new_tokens=MOST, do_sample=False)[0, start:].tolist()
        expected = [token for token in expected if token != tokenizer.eos_token_id]
        assert list(ours.tokens(asked, max_tokens=MOST)) == expected
        answer = "".join(ours.text(asked, max_tokens=MOST))
        assert answer == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
        messages.append({"role": "assistant", "content": answer})


@pytest.mark.skipif(not shutil.which("flite"), reason="needs the speech synthesiser flite")
def test_the_example_transcribes_as_transformers_does(tmp_path):
    import transformers

    repository, sound = "openai/whisper-tiny", tmp_path / "speech.wav"
    folder = exported(repository, "automatic-speech-recognition", tmp_path / "whisper")
    words = "The old lighthouse keeper counted twenty seven ships before the storm, and then he went to sleep."
    subprocess.run(["flite", "-voice", "slt", "-t", words, "-o", sound], check=True)
    with wave.open(str(sound)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    processor = transformers.AutoProcessor.from_pretrained(repository)
    theirs = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repository, dtype="float32")
    tokens = theirs.generate(**processor(samples, sampling_rate=16_000, return_tensors="pt"))
    expected = processor.decode(tokens[0], skip_special_tokens=True).strip()
    assert "ships" in expected
    assert subprocess.check_output([sys.executable, EXAMPLE, folder, sound], text=True).strip() == expected
