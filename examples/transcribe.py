"""Transcribes a WAV file with Whisper, whose two kinds of cache stay inside the compiled decoder.

pip install ".[generate]"
optimum-cli export onnx --model openai/whisper-tiny whisper
python examples/transcribe.py whisper speech.wav
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import netkiln

RATE, WINDOW, HOP = 16_000, 400, 160
CLIP = 30 * RATE  # the samples that the encoder takes at once


def read_wav(path):
    """One channel at Whisper's rate, from -1 to 1."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path}: this example reads only 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        samples, rate = frames.mean(axis=1) / 32768, file.getframerate()
    if rate == RATE or not len(samples):
        return samples
    count = max(round(len(samples) * RATE / rate), 1)
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


def mel_filters(bands):
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = (edges[band : band + 3] for band in range(bands))
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def log_mel(clip, bands):
    padded = np.pad(np.pad(clip, (0, CLIP - len(clip))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters(bands) @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)


def next_logits(decoder, tokens, encoded):
    inputs = {"input_ids": [tokens], "encoder_hidden_states": encoded}
    if "cache_position" in decoder.inputs:  # only some versions of Optimum ask for it
        inputs["cache_position"] = np.arange(len(tokens)) + decoder.length
    return decoder.run(inputs)["logits"][0, -1]


def opening_tokens(decoder, encoded, config, language):
    """Those that ask for a transcript with no timestamps. With no language given, the model names the one it hears."""
    tokens = [config["decoder_start_token_id"]]
    if config.get("is_multilingual"):
        languages = config["lang_to_id"]
        if language is None:
            decoder.reset()
            logits = next_logits(decoder, tokens, encoded)
            tokens.append(max(languages.values(), key=lambda token: logits[token]))
        elif f"<|{language}|>" in languages:
            tokens.append(languages[f"<|{language}|>"])
        else:
            raise SystemExit(f"the model knows no language {language!r}")
        tokens.append(config["task_to_id"]["transcribe"])
    return [*tokens, config["no_timestamps_token_id"]]


def transcribe(decoder, encoded, config, language):
    """Yields the likeliest token, again and again, up to the stop token."""
    opening = tokens = opening_tokens(decoder, encoded, config, language)
    decoder.reset()  # the next run fills the cross-attention caches from this clip
    for _ in range(config["max_length"] - len(opening)):
        logits = next_logits(decoder, tokens, encoded)
        logits[config["suppress_tokens"]] = -np.inf
        if tokens is opening:
            logits[config["begin_suppress_tokens"]] = -np.inf
        tokens = [int(logits.argmax())]
        if tokens[0] == config["eos_token_id"]:
            return
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sound", type=Path)
    parser.add_argument("--language", help="such as en; by default the model's guess")
    arguments = parser.parse_args()

    folder = arguments.folder
    bands = json.loads((folder / "config.json").read_bytes())["num_mel_bins"]
    config = json.loads((folder / "generation_config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoder = netkiln.compile(folder / "encoder_model.onnx")
    decoder = netkiln.compile(folder / "decoder_model_merged.onnx", state="auto")

    samples = read_wav(arguments.sound)
    for start in range(0, len(samples), CLIP):
        features = log_mel(samples[start : start + CLIP], bands)
        encoded = encoder.run({"input_features": features[None]})["last_hidden_state"]
        print(tokenizer.decode(list(transcribe(decoder, encoded, config, arguments.language))).strip())


if __name__ == "__main__":
    main()
