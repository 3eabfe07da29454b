"""Answers a prompt with SmolLM2, whose key/value cache stays inside the compiled model.

pip install ".[bench]"
python benchmarks/build_zoo.py zoo smollm2_step
python examples/generate_text.py zoo/smollm2_step/model.onnx "Why is the sky blue?"
"""

import argparse
import itertools
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import netkiln

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(model, prompt, stop):
    """Yields the likeliest token, again and again, up to the stop token."""
    tokens, seen = prompt, 0
    while True:
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
        }
        seen += len(tokens)
        tokens = [int(model.run(inputs)["logits"][0, -1].argmax())]
        if tokens[0] == stop:
            return
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    model = netkiln.compile(arguments.model, state="auto")

    prompt = tokenizer.encode(f"<|im_start|>user\n{arguments.prompt}<|im_end|>\n<|im_start|>assistant\n").ids
    tokens = generate(model, prompt, stop=tokenizer.encode("<|im_end|>").ids[0])
    began, answer, shown = time.perf_counter(), [], ""
    for token in itertools.islice(tokens, arguments.tokens):
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")  # a letter may take several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(f"\n[{len(answer)} tokens, {len(answer) / (time.perf_counter() - began):.1f} a second]")


if __name__ == "__main__":
    main()
