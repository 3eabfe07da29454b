import numpy as np
import onnx
import pytest
from support.onnx_text import assert_same, floats, graph_of, on_tensors

import netkiln
from netkiln import ir, reference
from netkiln.errors import AssumptionError, InputError, UnsupportedError
from netkiln.formats.onnx.table import TABLE
from netkiln.ops.sequences import SequenceReplace
from netkiln.rewrite.specialise import is_generic, specialise

SUM = "g (float[a, b] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
OPAQUE = """g (float[n] x, bool c) => (float[n] y) {
    a = local.First<gain = 2.0>(x)
    b = Relu(a)
    y = If(c) <then_branch = t () => (float[n] p) { p = local.Second(b) },
               else_branch = e () => (float[n] q) { q = Neg(x) }> }"""


def test_a_specialised_graph_takes_any_sizes_but_guards_its_axis():
    graph = specialise(graph_of(SUM), {"x": floats(2, 3), "axes": np.array([1])})
    assert not is_generic(graph)
    x = floats(5, 7)
    assert_same(reference.evaluate(graph, {"x": x, "axes": np.array([1])})["y"], x.sum(1))
    with pytest.raises(AssumptionError):
        reference.evaluate(graph, {"x": x, "axes": np.array([0])})


def test_squeezing_settles_only_which_sizes_are_one():
    graph = specialise(graph_of("g (float[] x) => (float[?] y) { y = Squeeze(x) }"), {"x": floats(1, 3)})
    assert reference.evaluate(graph, {"x": floats(1, 8)})["y"].shape == (8,)
    for other in (floats(2, 3), floats(1, 1), floats(3)):
        with pytest.raises(AssumptionError):
            reference.evaluate(graph, {"x": other})


def test_a_replay_that_knows_enough_translates_a_deferred_node():
    assert is_generic(graph_of(SUM))
    graph = ir.rebuild(graph_of(SUM), values={"axes": np.array([0])})
    assert str(graph.outputs["y"].type) == "f32[b]"


@pytest.mark.parametrize("suffix", ["json", "onnx"])
def test_unknown_operators_are_saved_again_and_refused_together(suffix, tmp_path):
    netkiln.save(graph_of(OPAQUE), path := tmp_path / f"model.{suffix}")
    if suffix == "onnx":
        onnx.checker.check_model(path, full_check=True)
        first = next(node for node in onnx.load(path).graph.node if node.op_type == "First")
        assert (first.domain, first.attribute[0].f) == ("local", 2.0)
    graph = netkiln.load(path)
    with pytest.raises(UnsupportedError, match=r"local\.First, local\.Second"):
        netkiln.compile(graph)


@pytest.mark.parametrize("operator", ["Elu<alpha = 0.5>", "Elu", 'Gelu<approximate = "tanh">'])
def test_an_operator_without_a_row_follows_its_definition(operator, monkeypatch):
    text, inputs = f"g (float[n] x) => (float[n] y) {{ y = {operator}(x) }}", {"x": floats(9)}
    by_row = reference.evaluate(graph_of(text), inputs)["y"]
    monkeypatch.delitem(TABLE.complete().readers, ("", operator.partition("<")[0]))
    assert_same(reference.evaluate(graph_of(text), inputs)["y"], by_row)


def test_overloads_of_a_function_are_told_apart():
    graph = graph_of("""g (float[2] x) => (float[2] y, float[2] z) { y = local.F:neg(x) z = local.F:abs(x) }
        <domain: "local", overload: "neg", opset_import: ["" : 21]> F (a) => (b) { b = Neg(a) }
        <domain: "local", overload: "abs", opset_import: ["" : 21]> F (a) => (b) { b = Abs(a) }""")
    x = np.array([1, -2], np.float32)
    assert_same(list(reference.evaluate(graph, {"x": x}).values()), [-x, abs(x)])


@pytest.mark.parametrize("run", [reference.evaluate, on_tensors])
@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_an_element_is_replaced_within_bounds_only(run, shape):
    with ir.Builder() as builder:
        sequence = builder.input("s", ir.SequenceType(ir.F32, shape))
        position = builder.input("i", ir.TensorType(ir.I64, ()))
        graph = builder.finish({"y": SequenceReplace()(sequence, floats(2), position)})
    a, b, c = floats(3, 2)
    assert_same(run(graph, {"s": [a, b, c], "i": np.array(-2)})["y"], [a, floats(2), c])
    for outside in (3, -4):
        with pytest.raises(InputError, match="outside the sequence"):
            run(graph, {"s": [a, b, c], "i": np.array(outside)})


@pytest.mark.parametrize("run", [reference.evaluate, on_tensors])
@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("g (optional(float[n]) o) => (float[n] y) { y = OptionalGetElement(o) }", {"o": None}),
        ("g (seq(float[n]) s) => (float[?] y) { y = ConcatFromSequence<axis = 0>(s) }", {"s": []}),
        ("g (seq(float[n]) s) => (seq(float[n]) y) { y = SequenceErase(s) }", {"s": []}),
        ("g (seq(float[n]) s) => (seq(float[n]) y) { y = Identity(s) }", {"s": floats(2, 2)}),
        ("g (seq(float[n]) s) => (seq(float[n]) y) { y = Identity(s) }", {"s": [np.zeros(2)]}),
        (
            "g (seq(float[n, m]) s) => (float[?, ?] y) { y = ConcatFromSequence<axis = 0>(s) }",
            {"s": [floats(2, 3), floats(3, 2)]},
        ),
    ],
)
def test_unsuitable_containers_are_refused(run, text, inputs):
    with pytest.raises(InputError):
        run(graph_of(text), inputs)
