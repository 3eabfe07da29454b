"""The peak resident memory of `netkiln generate` at 4 bits, and of llama.cpp on as many tokens. Linux only.

    python benchmarks/generation_memory.py FOLDER TEXT [--gguf Q4_0.gguf]

FOLDER is Optimum's export, and the prompt is the start of TEXT. Each figure is a whole process's, with its mapped
weights. netkiln's cache is filled first. For --gguf, llama-bench must be on the PATH.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer

# A child starts with its parent's peak, so a small process stands between this one and the one that is measured.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def peak_and_output(*command):
    """In MiB, with the lines that the command printed."""
    measured = [sys.executable, "-c", MEASURE, *map(str, command)]
    *lines, peak = subprocess.run(measured, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return int(peak) / 1024, lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokenizer.no_truncation()
    prompt = tokenizer.decode(tokenizer.encode(args.text.read_text("utf-8")).ids[: args.prompt_tokens])
    command = [sys.executable, "-m", "netkiln", "generate", "--weight-bits", 4, "--threads", args.threads, "--raw"]
    command += ["--temperature", 0, "--max-tokens", args.tokens, "--json", "--", args.folder, prompt]
    peak_and_output(*command)
    ours, lines = peak_and_output(*command)
    answer = json.loads(lines[-1])
    read, written = answer["prompt_tokens"], len(answer["tokens"])
    print(f"netkiln    {ours:.0f} MiB, reading {read} tokens and writing {written}")
    if args.gguf:
        counts = ["-p", 0, "-n", 0, "-pg", f"{read},{written}"]
        theirs, _ = peak_and_output("llama-bench", "-m", args.gguf, "-t", args.threads, "-r", 1, *counts)
        print(f"llama.cpp  {theirs:.0f} MiB; ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
