"""The perplexity of the zoo's language model on Python's help topics, in float and with quantised weights.

    pip install -e '.[bench]'
    python benchmarks/perplexity.py ZOO/smollm2_step/model.onnx [--keep FOLDER]

The calibrated variant sees windows from the second half of the text, and all are scored on windows from the first.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import netkiln
from netkiln.quantize import quantize

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 256


def windows(graph, tokens, count):
    """Evenly spaced prompts, each with an empty cache."""
    caches = {name: type.shape for name, type in graph.declared.items() if name.startswith("past")}
    empty = {name: np.zeros((1, heads, 0, size), np.float32) for name, (_, heads, _, size) in caches.items()}
    for start in np.linspace(0, len(tokens) - WINDOW, count, dtype=int):
        ids = tokens[None, start : start + WINDOW]
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(WINDOW)[None]} | empty


def perplexity(graph, prompts):
    model, losses = netkiln.compile(graph), []
    for prompt in prompts:
        logits, following = model.run(prompt)["logits"][0, :-1].astype(np.float64), prompt["input_ids"][0, 1:]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following])
    return np.exp(np.mean(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a folder to leave the quantised models in")
    args = parser.parse_args()

    graph = netkiln.load(args.model)
    text = "\n".join(topics[name] for name in sorted(topics))
    halves = np.array_split(np.array(Tokenizer.from_pretrained(TOKENIZER).encode(text).ids), 2)
    tests, calibration = list(windows(graph, halves[0], args.windows)), list(windows(graph, halves[1], 4))
    print(f"{'float':20} {perplexity(graph, tests):.2f}", flush=True)
    for label, bits, data in (("8bit", 8, None), ("4bit", 4, None), ("4bit_calibrated", 4, calibration)):
        quantized = quantize(graph, data, mode="weights", weight_bits=bits).graph
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
            netkiln.save(quantized, args.keep / f"{label}.onnx")
        print(f"{label:20} {perplexity(quantized, tests):.2f}", flush=True)


if __name__ == "__main__":
    main()
