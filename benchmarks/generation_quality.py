"""What 4- and 8-bit weights cost a language model in perplexity, in netkiln and in llama.cpp.

    python benchmarks/generation_quality.py FOLDER TEXT [--gguf F32.gguf Q8_0.gguf Q4_0.gguf]

FOLDER is Optimum's export. The text is scored as llama-perplexity does it: in windows of 512 tokens, of which the first
half is only read. netkiln quantises with no data, runs at the precision "int8", and takes the scored tokens one at a
time, as in generation. For --gguf, llama-perplexity must be on the PATH, and the files must have a vocabulary:
llama.cpp's convert_hf_to_gguf.py and llama-quantize make such. Each ratio is to the same engine's float model.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import netkiln
from netkiln.quantize import quantize


def logits_after(model, tokens, start):
    """Feeds the tokens from `start` on to a model whose state holds those before."""
    inputs = {
        "input_ids": tokens[None, start:],
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(start, len(tokens))[None],
    }
    return model.run({name: inputs[name] for name in inputs.keys() & model.inputs.keys()})["logits"][0]


def perplexity(path, windows, precision):
    losses, half = [], windows.shape[1] // 2
    with netkiln.compile(path, precision=precision, state="auto") as model:
        for window in windows:
            model.reset()
            if precision == "fp32":  # at once is quicker, and differs only by rounding
                logits = logits_after(model, window[:-1], 0)[half:]
            else:
                logits_after(model, window[:half], 0)
                logits = [logits_after(model, window[: at + 1], at)[-1] for at in range(half, len(window) - 1)]
            for row, following in zip(logits, window[half + 1 :], strict=True):
                losses.append(np.log(np.exp(row - row.max()).sum(dtype=np.float64)) + row.max() - row[following])
    return np.exp(np.mean(losses))


def llama_perplexity(path, text, windows):
    count, size = windows.shape
    command = ["llama-perplexity", "-m", path, "-f", text, "-c", str(size), "-b", str(size), "--chunks", str(count)]
    printed = subprocess.run([*command, "--no-escape"], capture_output=True, text=True, check=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", printed.stdout + printed.stderr)[1])


def report(engine, exact, eight, four):
    print(f"{engine:10} float {exact:.3f}  8 bits x{eight / exact:.4f}  4 bits x{four / exact:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--cut", type=Path, help="quantise this copy of the model, which gives only the last logits")
    parser.add_argument("--gguf", type=Path, nargs=3, metavar=("F32", "Q8_0", "Q4_0"))
    parser.add_argument("--windows", type=int, default=40)
    parser.add_argument("--window", type=int, default=512)
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokens = tokenizer.encode(args.text.read_text("utf-8"), add_special_tokens=False).ids
    windows = np.reshape(tokens[: args.windows * args.window], (args.windows, args.window))
    print(f"{windows.size} tokens, of which {args.windows * (args.window // 2 - 1)} are scored", flush=True)

    found = [perplexity(args.folder / "model.onnx", windows, "fp32")]
    with tempfile.TemporaryDirectory() as scratch:
        for bits in (8, 4):
            path = Path(scratch, f"{bits}.onnx")
            netkiln.save(quantize(args.cut or args.folder / "model.onnx", mode="weights", weight_bits=bits).graph, path)
            found.append(perplexity(path, windows, "int8"))
    report("netkiln", *found)
    if args.gguf:
        report("llama.cpp", *(llama_perplexity(path, args.text, windows) for path in args.gguf))


if __name__ == "__main__":
    main()
