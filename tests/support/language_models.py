"""Tiny language models with the names and the files that exporters give, and the same models in NumPy."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import netkiln
from netkiln import build, ir

SPECIAL = ["<start>", "<end>", "<user>", "<assistant>"]
WORDS = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
START, END, WIDTH, CONTEXT = 0, 1, 32, 600
TEMPLATE = """{% for message in messages %}
  {% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("no such role") }}{% endif %}
<{{ message.role }}>{{ message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""

_random = np.random.default_rng(0)
TABLE, PLACES = (_random.standard_normal((rows, WIDTH), np.float32) for rows in (len(WORDS), CONTEXT))
HEAD = _random.standard_normal((WIDTH, len(WORDS)), np.float32)
KEY, CROSS = _random.standard_normal((2, WIDTH, WIDTH), np.float32) / WIDTH


def _softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


def logits_after(tokens, source=None):
    """From the whole sequence, with no cache."""
    hidden = TABLE[tokens].astype(np.float64) + PLACES[: len(tokens)]
    for _ in range(2):  # the second layer's cache shows whether the first was causal
        keys = hidden @ KEY
        hidden = np.array([x + _softmax(keys[: at + 1] @ x) @ hidden[: at + 1] for at, x in enumerate(hidden)])
    if source is None:
        return hidden[-1] @ HEAD
    encoded = TABLE[source] * PLACES[: len(source)]
    return (hidden[-1] + _softmax(encoded @ CROSS @ hidden[-1]) @ encoded * 8) @ HEAD


def greedy(tokens, count, source=None):
    answer = []
    for _ in range(count):
        answer.append(int(logits_after([*tokens, *answer], source).argmax()))
    return answer


def _attend(x, keys, values, seen=None):
    scores = x[:, None] @ keys.swapaxes(2, 3)
    return (build.Softmax((3,))(scores if seen is None else build.where(seen, scores, -1e30)) @ values)[:, 0]


def _layers(input_ids, pasts, middle="", is_causal=True, positions=None):
    old = next((x.shape[2] for x in pasts.values()), 0)
    places = ir.iota(input_ids.shape[1]) + old
    hidden = build.take(TABLE, input_ids) + build.take(PLACES, places if positions is None else positions)
    seen, presents = ir.iota(old + input_ids.shape[1]) <= places[:, None], {}
    for layer in range(2):
        joined = []
        for part, new in (("key", hidden @ KEY), ("value", hidden)):
            name = f"{layer}{middle}.{part}"
            joined.append(build.concat([pasts[f"past_key_values.{name}"], new[:, None]], 2) if pasts else new[:, None])
            presents[f"present.{name}"] = joined[-1]
        hidden = hidden + _attend(hidden, *joined, seen if is_causal else None)
    return hidden, presents


def _pasts(middle=""):
    names = (f"past_key_values.{layer}{middle}.{part}" for layer in range(2) for part in ("key", "value"))
    return dict.fromkeys(names, f"f32[batch, 1, old, {WIDTH}]")


def decoder(cached=True):
    def step(input_ids, attention_mask, position_ids, **pasts):
        hidden, presents = _layers(input_ids, pasts, positions=position_ids)
        # A mask of the wrong length spoils the logits.
        spoilt = attention_mask.sum() - position_ids.max() - 1
        return {"logits": (hidden + spoilt.astype("float32")) @ HEAD, **(presents if cached else {})}

    tokens = {"input_ids": "i64[batch, new]", "attention_mask": "i64[batch, all]", "position_ids": "i64[batch, new]"}
    return build.trace(step, **tokens, **(_pasts() if cached else {}))


def _encode(input_ids):
    return {"last_hidden_state": build.take(TABLE, input_ids) * build.take(PLACES, ir.iota(input_ids.shape[1]))}


def _opening(input_ids, encoder_hidden_states):
    hidden, presents = _layers(input_ids, {}, ".decoder")
    keys, values = (encoder_hidden_states @ CROSS)[:, None], encoder_hidden_states[:, None]
    logits = (hidden + _attend(hidden, keys, values) * 8) @ HEAD
    return {"logits": logits, **presents, "present.0.encoder.key": keys, "present.0.encoder.value": values}


def _later(input_ids, **pasts):
    """As if traced with one token: it has no causal mask."""
    keys, values = (pasts.pop(f"past_key_values.0.encoder.{part}") for part in ("key", "value"))
    hidden, presents = _layers(input_ids, pasts, ".decoder", is_causal=False)
    return {"logits": (hidden + _attend(hidden, keys, values) * 8) @ HEAD, **presents}


def _merged(input_ids, encoder_hidden_states, use_cache_branch, **pasts):
    names = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    placeholders = [build.constant(np.zeros((0, 1, 1, WIDTH), np.float32))] * 2
    results = build.cond(
        use_cache_branch.reshape(),
        lambda: [*_later(input_ids, **pasts).values(), *placeholders],
        lambda: list(_opening(input_ids, encoder_hidden_states).values()),
    )
    return dict(zip(names, results, strict=True))


def encoder_and_decoders():
    """By the stems of their files."""
    tokens, encoded = {"input_ids": "i64[batch, new]"}, {"encoder_hidden_states": f"f32[batch, source, {WIDTH}]"}
    crossed = {f"past_key_values.0.encoder.{part}": f"f32[batch, 1, crossed, {WIDTH}]" for part in ("key", "value")}
    pasts = _pasts(".decoder") | crossed
    return {
        "encoder_model": build.trace(_encode, **tokens),
        "decoder_model": build.trace(_opening, **tokens, **encoded),
        "decoder_with_past_model": build.trace(_later, **tokens, **pasts),
        "decoder_model_merged": build.trace(_merged, **tokens, **encoded, use_cache_branch="bool[1]", **pasts),
    }


def write_folder(folder, graphs, **config):
    """An export with a tokenizer that has a token for each byte, and with no stop token."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, graph in graphs.items():
        (folder / stem).parent.mkdir(exist_ok=True)
        netkiln.save(graph, folder / f"{stem}.onnx")
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(WORDS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.enable_truncation(3)  # which generation must ignore
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT, **config}))
    return folder


def write_chat_folder(folder):
    write_folder(folder, {"model": decoder()})
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 12}))
    return folder
