"""Coverage-guided fuzzing of one reader: `PYTHONPATH=tests python tools/fuzz_reader.py READER FOLDER [FLAG...]`.

The flags are libFuzzer's. The folder, a new one, gets the corpus and any input that fails. An input's first byte
chooses the model whose file the rest replaces.
"""

import random
import sys
from pathlib import Path

import atheris

program, reader, folder, *flags = sys.argv
models, corpus = Path(folder, "models"), Path(folder, "corpus")
models.mkdir(parents=True)
corpus.mkdir()

# A reader is imported on first use, so each sample is loaded inside this block.
with atheris.instrument_imports(include=["netkiln.formats", "netkiln.ir.parsing"]):
    from damage.mutation import mutated
    from damage.samples import limit_process, samples

    valid = samples(reader, models)[:256]
    limit_process()
    for at, sample in enumerate(valid):
        sample.loads(content := sample.file.read_bytes())
        Path(corpus, f"sample{at}").write_bytes(bytes([at]) + content)


def attempt(data: bytes) -> None:
    if data:
        valid[data[0] % len(valid)].loads(data[1:])


def mutate(data: bytes, most: int, seed: int) -> bytes:
    """libFuzzer's own changes seldom get past a format's syntax, so every other one is ours."""
    if seed % 2 or len(data) < 16:
        return atheris.Mutate(data, most)
    return (data[:1] + mutated(data[1:], random.Random(seed)))[:most]


atheris.Setup([program, str(corpus), f"-artifact_prefix={folder}/", *flags], attempt, custom_mutator=mutate)
atheris.Fuzz()
