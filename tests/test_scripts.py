"""The examples, and the benchmarks that the manual names without a command. test_docs.py runs the others."""

import platform

import numpy as np
import pytest
from support.language_models import write_chat_folder
from support.stand_ins import run_script, stand_in_checkout

pytestmark = pytest.mark.slow

DIGITS, IMAGES = "zoo/digits/model.onnx", "zoo/digits/main.npz"
only_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
only_linux = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("benchmarks/call_cost.py", "60 inputs and outputs"),
        (f"benchmarks/exported.py {DIGITS} {IMAGES}", "same bits: True"),
        (f"benchmarks/formats.py {IMAGES} {DIGITS} examples/digits.onnx", "distance 0e+00  examples"),
        pytest.param("benchmarks/limits.py", "GB/s", marks=only_x86),
        ("benchmarks/generation.py zoo/smollm2_step/model.onnx --lap netkiln", '"long"'),
        ("benchmarks/many_cores.py zoo/digits", "32 threads"),
        ("benchmarks/scaling.py zoo", "GFLOP/s"),
        (f"benchmarks/sharing.py {DIGITS} {IMAGES}", "times as long"),
        ("benchmarks/trees.py --trees 9 --depth 3", "the same row"),
        ("examples/generate_text.py zoo/smollm2_step/model.onnx Hello --tokens 3", "[3 tokens"),
    ],
)
def test_a_script_runs(line, printed, tmp_path):
    assert printed in run_script(f"python {line}", stand_in_checkout(tmp_path))


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("generation_quality.py chat chat/text.txt --windows 2 --window 16", "4 bits x"),
        pytest.param(
            "generation_memory.py chat chat/text.txt --prompt-tokens 9 --tokens 5", "writing 5", marks=only_linux
        ),
    ],
)
def test_generation_is_measured(line, printed, tmp_path):
    (write_chat_folder(tmp_path / "chat") / "text.txt").write_text("The sky is blue because air scatters blue light.")
    assert printed in run_script(f"python benchmarks/{line}", stand_in_checkout(tmp_path))


def test_an_image_model_is_quantised_on_photographs(tmp_path):
    folder = stand_in_checkout(tmp_path)
    np.savez(folder / "zoo/resnet50/main", pixel_values=np.random.default_rng(0).random((1, 3, 224, 224), np.float32))
    assert '"worst_snr"' in run_script("python benchmarks/quantised.py zoo resnet50", folder)


def test_a_kitten_is_nearer_to_a_cat_than_the_market_is(tmp_path):
    line = 'python examples/embed_sentences.py "A cat sleeps." "The market fell." "A kitten naps."'
    printed = run_script(line, stand_in_checkout(tmp_path))
    assert printed.index("cat") < printed.index("kitten") < printed.index("market")
