"""What a model takes, gives and refuses."""

import array

import numpy as np
import pytest
from support.onnx_text import model_bytes
from support.processes import linux_only

import netkiln
from netkiln import ir
from netkiln.build import trace
from netkiln.errors import InputError, UnsupportedError
from netkiln.runtime.compiler import Compiler
from netkiln.runtime.threads import default_threads

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def doubler():
    return netkiln.compile(
        trace(lambda x: {"y": x * 2, "same": x, "again": x * 2, "one": ir.constant(1)}, x="f32[n, 3]")
    )


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "model.onnx").write_bytes(model_bytes(text))
        return path

    return save


@pytest.fixture
def plans(monkeypatch):
    """Gains an item for each graph that is compiled."""
    seen, plan = [], Compiler.plan
    monkeypatch.setattr(Compiler, "plan", lambda self, graph, **more: seen.append(graph) or plan(self, graph, **more))
    return seen


class Foreign:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)


def read_only():
    copy = X.copy()
    copy.flags.writeable = False
    return copy


@pytest.mark.parametrize(
    "given",
    [
        X,
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        read_only(),
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 3),
        X.tolist(),
        Foreign(),
        memoryview(array.array("f", range(12))).cast("B").cast("f", (4, 3)),
    ],
)
def test_inputs_may_have_any_layout(doubler, given):
    for _ in range(2):
        np.testing.assert_array_equal(doubler.run({"x": given})["y"], X * 2, strict=True)


def test_outputs_are_ordered_described_and_the_callers_own(doubler):
    first, _ = doubler.run({"x": X}), doubler.run({"x": -X})
    assert list(first) == list(doubler.outputs) == ["y", "same", "again", "one"]
    assert (doubler.inputs["x"].dtype, doubler.outputs["y"].shape) == ("float32", ("n", 3))
    for name, wanted in {"y": X * 2, "same": X, "again": X * 2, "one": 1}.items():
        np.testing.assert_array_equal(first[name], wanted)
        first[name][...] = 0
    assert X.any()
    assert doubler.run({"x": X[:0]})["y"].shape == (0, 3)
    assert doubler.run({"x": X})["one"] == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, 'the input "x" is missing'),
        ({"X": X}, 'there is no input "X", and the input "x" is missing; the model\'s inputs are "x"'),
        ({"x": X, "z": X}, 'there is no input "z"'),
        ({"x": X.astype(float)}, r"must be f32\[n, 3\], not float64\[4, 3\]"),
        ({"x": X[0]}, r"must be f32\[n, 3\], not float32\[3\]"),
        ({"x": X.T}, "its axis 1 has size 4"),
        ({"x": None}, "must be f32"),
        ({"x": [[1], [2, 3]]}, "cannot be read as an array"),
        ([X], "must be a dict"),
    ],
)
def test_bad_inputs_get_one_clear_message(doubler, inputs, message):
    doubler.run({"x": X})
    with pytest.raises(InputError, match=message):
        doubler.run(inputs)


@pytest.mark.parametrize(
    ("type", "given"),
    [("i8", [300]), ("i4", [100]), ("u64", [-1]), ("i32", [np.array(2**40)]), ("bool", [2])],
)
def test_a_list_of_integers_never_wraps(type, given):
    model = netkiln.compile(trace(lambda x: x.astype(np.int64), x=f"{type}[n]"))
    assert model.run({"x": [1, 0]})["output"].tolist() == [1, 0]
    with pytest.raises(InputError, match=f"{given[0]} does not fit"):
        model.run({"x": given})
    with pytest.raises(InputError, match="not float64"):
        model.run({"x": [0.5]})


def test_only_a_graph_can_be_saved(tmp_path):
    with pytest.raises(InputError, match="takes a graph"):
        netkiln.save("model.onnx", tmp_path / "copy.onnx")


@pytest.mark.parametrize("threads", [1, 3])
def test_an_index_out_of_range_names_the_file_and_the_node(saved, threads):
    path = saved("g (float[4,3] x, int64[n] at) => (float[n,3] y) { [lookup] y = Gather(x, at) }")
    model, at = netkiln.compile(path, threads=threads), np.zeros(100_000, np.int64)
    at[-5] = 4
    with pytest.raises(InputError, match=r'model.onnx: node "lookup" \(Gather\): index 4 is out of range'):
        model.run({"x": X, "at": at})
    np.testing.assert_array_equal(model.run({"x": X, "at": at - 1})["y"], X[at - 1])


@pytest.mark.parametrize("second", ["n", "m"])
def test_broadcasting_takes_a_second_build_but_a_mistake_does_not(saved, plans, second):
    path = saved(f"g (float[n,3] a, float[{second},3] b) => (float[?,3] y) {{ y = Sub(a, b) }}")
    model = netkiln.compile(netkiln.load(path))
    with pytest.raises(InputError, match="sizes 4 and 2 meet"):
        model.run({"a": X, "b": X[:2]})
    assert len(plans) == 1
    for a, b in [(X, X[:1]), (X, X[::-1]), (X[:1], X)]:
        np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], a - b)
    with pytest.raises(InputError, match="sizes 4 and 2 meet"):
        model.run({"a": X, "b": X[:2]})
    assert len(plans) == 2


def test_sizes_that_are_both_called_by_a_question_mark_take_one_build(saved, plans):
    model = netkiln.compile(netkiln.load(saved('g (float["?", "?"] x) => (float[?, ?] y) { y = Transpose(x) }')))
    np.testing.assert_array_equal(model.run({"x": X})["y"], X.T)
    assert len(plans) == 1


@pytest.mark.parametrize("read", [netkiln.load, str])
def test_an_initializer_may_be_overridden(saved, read):
    model = netkiln.compile(read(saved("g (float[n,3] x, float w = {2}) => (float[n,3] y) { y = Mul(x, w) }")))
    assert list(model.inputs) == ["x"]
    for extra, factor in [({}, 2), ({"w": np.float32(5)}, 5), ({"w": np.float32(7)}, 7), ({}, 2)]:
        np.testing.assert_array_equal(model.run({"x": X, **extra})["y"], X * factor)


def test_a_generic_model_is_specialised_once_for_each_rank(saved, plans):
    model = netkiln.compile(
        netkiln.load(saved("g (float[] x, int64[1] axes) => (float[] y) { y = Unsqueeze(x, axes) }"))
    )
    assert not plans
    for x, axis in [(X, 0), (X, 2), (X[0], 0), (X[:2], 0), (X[1:], 2)]:
        np.testing.assert_array_equal(model.run({"x": x, "axes": [axis]})["y"], np.expand_dims(x, axis), strict=True)
    assert len(plans) == 3
    with pytest.raises(InputError, match='"x"'):
        model.run({"x": X.astype(int), "axes": [0]})


def test_sequences_and_optionals_are_lists_and_none(saved):
    text = """g (seq(float[?]) xs, optional(float[1]) extra) => (seq(float[?]) ys, bool has) {
        has = OptionalHasElement(extra)
        one = Constant <value = float[1] {1}> ()
        ys = SequenceInsert(xs, one) }"""
    model = netkiln.compile(saved(text))
    outputs = model.run({"xs": [X[0], [5.0]], "extra": None})
    assert ([y.tolist() for y in outputs["ys"]], outputs["has"]) == ([[0, 1, 2], [5], [1]], False)
    assert model.run({"xs": [], "extra": X[0, :1]})["has"]


def test_dims_may_be_fixed_and_freed(saved):
    path = saved("g (float[1,width] x) => (int64[2] y) { y = Shape(x) }")
    assert netkiln.compile(path, dims={"width": 3}).inputs["x"].shape == (1, 3)
    assert netkiln.compile(path, shapes={"x": ["batch", 3]}).run({"x": X})["y"].tolist() == [4, 3]
    with pytest.raises(UnsupportedError, match="only when compiling an ONNX file"):
        netkiln.compile(netkiln.load(path), shapes={"x": ["batch", 3]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"m": 1}}, "the named dims are: n"),
        ({"dims": {"n": -1}}, "a size must be"),
        ({"shapes": {"z": [1]}}, 'no tensor input "z"'),
        ({"shapes": {"x": "m"}}, "a shape is a list"),
        ({"threads": 0}, "threads must be"),
        ({"precision": "fp8"}, "fp8. is not one of fp32"),
        ({"device": "abacus"}, "abacus"),
        ({"disable": ["nothing"]}, "nothing"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(netkiln.Error, match=message):
        netkiln.compile(trace(lambda x: -x, x="f32[n]"), **options)


def test_random_operators_draw_anew_on_each_run(saved):
    model = netkiln.compile(saved("g () => (float[8] y) { y = RandomNormal <shape = [8]> () }"))
    assert len({model.run({})["y"].tobytes() for _ in range(3)}) == 3


@linux_only
@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/hidden",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_the_default_thread_count_respects_cores_affinity_and_quotas(tmp_path, monkeypatch, files, most):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_threads(tmp_path) == most


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", None, "m.onnx: cannot be read"),
        ("m.onnx", b"", "empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", b"\xef\xbb\xbf\n<!DOCTYPE html>", "web page"),
        ("m.onnx", model_bytes("g (float x) => (float y) { y = Neg(x) }")[:30], "truncated"),
        ("m.png", b"\x89PNG", "not a model in a known format"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(netkiln.Error, match=message):
        netkiln.compile(tmp_path / name)


def test_a_format_is_known_by_its_content(saved):
    path = saved("g (float x) => (float y) { y = Neg(x) }")
    assert netkiln.compile(path.rename(path.with_name("download"))).run({"x": 2})["y"] == -2
