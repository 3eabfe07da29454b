"""Caches of keys and values: their stored type, and the short way through a run that lets them grow."""

import numpy as np
import pytest

import netkiln
from netkiln import build, ir
from netkiln.errors import InputError
from netkiln.ops.normalization import Softmax

SIZE = 72
STATE = {"past_keys": "keys", "past_values": "values", "past_log": "log"}


def step(q, k, v, past_keys, past_values, past_log):
    keys, values = ir.concat([past_keys, k], 2), ir.concat([past_values, v], 2)
    y = Softmax((3,))(q @ (keys * 0.125).swapaxes(2, 3)) @ values
    return {"y": y, "keys": keys, "values": values, "log": ir.concat([past_log, q], 2)}


def compiled(precision):
    new, old = f"f32[1, 2, s, {SIZE}]", f"f32[1, 2, p, {SIZE}]"
    graph = build.trace(step, q=new, k=new, v=new, **dict.fromkeys(STATE, old))
    return netkiln.compile(graph, precision=precision, state=STATE)


def attention(q, k, v):
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) * 0.125)
    return weights / weights.sum(3, keepdims=True) @ v


@pytest.mark.parametrize(("precision", "stored"), [("fp32", np.float32), ("int8", np.float16)])
def test_keys_and_values_have_16_bits_at_int8_alone(precision, stored):
    model = compiled(precision)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 1000, SIZE), np.float32)
    kept_k, kept_v = (x.astype(stored).astype(np.float32) for x in (k, v))

    def check(model, start, stop):
        new = {name: x[:, :, start:stop].copy() for name, x in zip("qkv", (q, k, v), strict=True)}
        want = attention(new["q"], kept_k[:, :, :stop], kept_v[:, :, :stop])
        np.testing.assert_allclose(model.run(new)["y"], want, atol=1e-5)
        assert model.length == stop

    stops = [1, 2, 3, 4, 5, 6, 7, 60, 61, 63, 900, 901]
    for start, stop in zip([0, *stops], stops, strict=False):
        check(model, start, stop)
    for name, want in zip(STATE, (kept_k, kept_v, q), strict=True):
        np.testing.assert_array_equal(model.state[name], want[:, :, :901], strict=True)

    clone = model.clone()
    model.truncate(300)
    check(model, 300, 302)
    model.reset()
    check(model, 0, 9)
    check(clone, 901, 902)
    model.reset({"past_keys": k[:, :, :5], "past_values": v[:, :, :5], "past_log": q[:, :, :5]})
    check(model, 5, 6)

    with pytest.raises(InputError):
        model.run({"q": q[:, :, :1].copy(), "k": k[:, :1, :1].copy(), "v": v[:, :, :1].copy()})
    check(model, 6, 7)


def test_a_halved_state_is_given_in_its_declared_type():
    with pytest.raises(InputError, match=r'"past_keys" must be f32'):
        compiled("int8").reset({"past_keys": np.zeros((1, 2, 1, SIZE), np.float16)})


def test_a_state_outgrows_its_room_many_times():
    def append(x, past):
        present = ir.concat([past, x], 0)
        return {"total": present.sum(0), "present": present}

    model = netkiln.compile(build.trace(append, x="i64[s, 4096]", past="i64[p, 4096]"), state={"past": "present"})
    for length in range(1, 300):
        total = model.run({"x": np.full((1, 4096), length)})["total"]
        assert (total == length * (length + 1) // 2).all()


def test_a_cross_attention_cache_has_16_bits_too():
    def decode(q, past_key, past_cross_key):
        keys = ir.concat([past_key, q], 2)
        own = Softmax((3,))(q @ (keys * 0.125).swapaxes(2, 3)) @ keys
        y = Softmax((3,))(own @ (past_cross_key * 0.125).swapaxes(2, 3)) @ past_cross_key
        return {"y": y, "present_key": keys}

    sizes = {"q": "s", "past_key": "p", "past_cross_key": "t"}
    graph = build.trace(decode, **{name: f"f32[1, 2, {size}, {SIZE}]" for name, size in sizes.items()})
    model = netkiln.compile(graph, precision="int8", state="auto")
    q, cross = (np.random.default_rng(n).standard_normal((1, 2, n, SIZE), np.float32) for n in (4, 150))
    kept_q, kept_cross = (x.astype(np.float16).astype(np.float32) for x in (q, cross))
    model.reset({"past_cross_key": cross})
    for _ in range(2):
        for at in range(4):
            own = attention(q[:, :, at : at + 1], kept_q[:, :, : at + 1], kept_q[:, :, : at + 1])
            got = model.run({"q": q[:, :, at : at + 1].copy()})["y"]
            np.testing.assert_allclose(got, attention(own, kept_cross, kept_cross), atol=1e-5)
        model.truncate(0)
    np.testing.assert_array_equal(model.state["past_cross_key"], kept_cross, strict=True)
