"""Ranks sentences by how near they are in meaning to the first, with MiniLM.

pip install huggingface_hub "tokenizers<1"
python examples/embed_sentences.py "A cat sleeps." "The market fell." "A kitten naps."
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import netkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(model, tokenizer, sentences):
    """A unit vector for each sentence: the mean of its tokens' states."""
    encoded = [tokenizer.encode(sentence).ids for sentence in sentences]
    ids = np.zeros((len(encoded), max(map(len, encoded))), np.int64)
    for row, tokens in zip(ids, encoded, strict=True):
        row[: len(tokens)] = tokens
    mask = (ids != 0).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    totals = (model.run(inputs)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", nargs="+")
    sentences = parser.parse_args().sentences

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    model = netkiln.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    vectors = embed(model, tokenizer, sentences)
    for similarity, sentence in sorted(zip(vectors @ vectors[0], sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
