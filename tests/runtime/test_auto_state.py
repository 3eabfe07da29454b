"""`state="auto"`, and cutting a state back."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from support.commands import command
from support.language_models import PLACES, TABLE, encoder_and_decoders, logits_after

import netkiln
from netkiln import build
from netkiln.errors import InputError
from netkiln.runtime.builds import Variant


def running_sum(past, present, **others):
    def step(x, **given):
        joined = build.concat([given[past], x], 1)
        return {"total": joined.sum(1), present: joined, **{f"present{x[4:]}": given[x] + 1 for x in others}}

    return build.trace(step, x="f32[batch, new]", **{past: "f32[batch, old]"}, **others)


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("past_key_self_11", "present_key_self_11"),
    ],
)
def test_a_past_is_paired_and_can_be_cut_back(past, present):
    model = netkiln.compile(running_sum(past, present), state="auto")
    assert (list(model.inputs), list(model.outputs), model.length) == (["x"], ["total"], 0)
    model.run({"x": [[1, 2, 4], [0, 0, 1]]})
    whole = model.clone()
    model.truncate(2)
    assert model.run({"x": [[8], [2]]})["total"].tolist() == [11, 2]
    assert (model.length, whole.state[past].tolist()) == (3, [[1, 2, 4], [0, 0, 1]])
    for length in (-1, 4, 1.5):
        with pytest.raises(InputError, match="length 3 cannot be cut back to"):
            model.truncate(length)
    model.truncate(0)
    assert model.run({"x": [[5]]})["total"].tolist() == [5]


def test_a_recurrent_state_is_paired_but_cannot_be_cut_back():
    model = netkiln.compile(running_sum("past", "present", past_conv="f32[batch, 2]"), state="auto")
    for _ in range(2):
        model.run({"x": [[1]]})
    assert (model.state["past_conv"].tolist(), model.length) == ([[2, 2]], None)
    with pytest.raises(InputError, match="cannot be cut back"):
        model.truncate(1)


def test_names_that_do_not_pair_are_an_error():
    with pytest.raises(InputError, match="found no input"):
        netkiln.compile(running_sum("past_values", "forecast"), state="auto")
    with pytest.raises(InputError, match='is "auto" or a dict'):
        netkiln.compile(running_sum("past", "present"), state="yes")


def test_a_merged_decoder_fills_its_caches_on_the_first_run(tmp_path, unextended):
    netkiln.save(encoder_and_decoders()["decoder_model_merged"], path := tmp_path / "merged.onnx")
    assert len(command("compile", path, "--state", "auto", "--no-general", "--json")["entries"]) == 2
    model = netkiln.compile(path, state="auto")
    assert (set(model.inputs), list(model.outputs)) == ({"input_ids", "encoder_hidden_states"}, ["logits"])

    def check(model, tokens, new, source):
        encoded = (TABLE[source] * PLACES[: len(source)])[None]
        logits = model.run({"input_ids": [tokens[-new:]], "encoder_hidden_states": encoded})["logits"]
        np.testing.assert_allclose(logits[0, -1], logits_after(tokens, source), atol=2e-3)

    check(model, [5, 6, 7], 3, [9, 10])
    check(model, [5, 6, 7, 8], 1, [9, 10])
    check(pickle.loads(pickle.dumps(model)), [5, 6, 7, 8, 9], 1, [9, 10])
    model.truncate(2)
    check(model.clone(), [5, 6, 20], 1, [9, 10])
    check(model, [5, 6, 21], 1, [9, 10])
    model.truncate(0)
    check(model, [30, 31], 2, [11, 12, 13])


def test_a_decoder_that_cannot_fill_its_cross_attention_cache_asks_for_it():
    model = netkiln.compile(encoder_and_decoders()["decoder_with_past_model"], state="auto")
    with pytest.raises(InputError, match=r"encoder.*give its value to reset"):
        model.run({"input_ids": [[5]]})


GROUPED = """<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
g (float[b, n, 16] q, float[b, n, 8] k, int64[b, all] mask,
   float[b, 1, old, %s] past_key, float[b, 1, old, %s] past_value)
    => (float[b, n, 16] y, float[b, 1, all, 8] present_key, float[b, 1, all, 8] present_value)
<int64[1] one = {1}, int64 second = {1}> {
    counts = ReduceSum (mask, one)
    wide_last = Sub (counts, one)
    last = Cast <to = 6> (wide_last)
    sizes = Shape (mask)
    wide_total = Gather (sizes, second)
    total = Cast <to = 6> (wide_total)
    y, present_key, present_value = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (
        q, k, k, past_key, past_value, last, total)
}"""


@pytest.mark.parametrize("head_size", ["8", "kv_cache_dim"])
def test_the_cache_of_a_group_query_attention(head_size, tmp_path):
    onnx.save(onnx.parser.parse_model(GROUPED % (head_size, head_size)), path := tmp_path / "model.onnx")
    q, k = (np.random.default_rng(size).standard_normal((1, 5, size), np.float32) for size in (16, 8))
    empty = dict.fromkeys(["past_key", "past_value"], np.zeros((1, 1, 0, 8), np.float32))
    (expected,) = onnxruntime.InferenceSession(path).run(["y"], {"q": q, "k": k, "mask": [[1] * 5], **empty})
    model = netkiln.compile(path, state="auto")
    for start, stop in [(0, 3), (3, 4), (4, 5), (2, 5)]:
        model.truncate(start)
        y = model.run({"q": q[:, start:stop], "k": k[:, start:stop], "mask": [[1] * stop]})["y"]
        np.testing.assert_allclose(y, expected[:, start:stop], atol=1e-5)
    assert len(model._model._variants) == 1 and model._model._variants[Variant()].compiled.appended

    # A mask that counts fewer tokens than the cache holds has the new one written over an old one.
    inputs = {"q": q[:, :1], "k": k[:, :1], "mask": [[1, 1, 1, 0, 0, 0]]}
    expected = onnxruntime.InferenceSession(path).run(None, inputs | model.state)
    np.testing.assert_allclose(model.run(inputs)["y"], expected[0], atol=1e-5)
    np.testing.assert_allclose(model.state["past_key"][:, :, :3], expected[1][:, :, :3], atol=1e-5)
