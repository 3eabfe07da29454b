"""Short ONNX models that ask for a great deal, and long ones that must not."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_text import assert_same, expected, floats, graph_of, model_bytes

import netkiln
from netkiln import ir
from netkiln.errors import InputError, ModelError, UnsupportedError
from netkiln.formats.onnx import functions, read
from netkiln.reference import evaluate

FAR = 2**63 - 1
CONDITION = "total = ReduceSum(a) c = Cast<to = 9>(total)"
BRANCHES = "If(c) <then_branch: graph = @k, else_branch: graph = @k>"


def model(body, x="float[n]"):
    return f"g ({x} x) => (float[] y) {{ {body} }}"


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


def ones(rank):
    return f"float{[1] * rank}"


def chain(step, count, first="Identity(x)", last="Identity"):
    """In a step, {a} is its input, {b} its output and {at} its number."""
    steps = " ".join(step.format(a=f"t{at}", b=f"t{at + 1}", at=at) for at in range(count))
    return f"t0 = {first} {steps} y = {last}(t{count})"


def in_branches(call, depth):
    for at in range(depth):
        then, otherwise = f"t () => (float[] p{at}) {{ p{at} = {call} }}", "e () => (float[] q) { q = Neg(a) }"
        call = f"If(c) <then_branch = {then}, else_branch = {otherwise}>"
    return call


def in_loops(call, depth):
    for at in range(depth):
        body = f"b (int64 i{at}, bool c{at}, float[] v{at}) => (bool c{at}, float[] w{at}) {{ w{at} = {call} }}"
        call = f"Loop(one, , x) <body = {body}>"
    return f"one = Constant<value_int = 1>() y = {call}"


def calling(*bodies, attributes="", call="local.F0(x)"):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    definitions = (f"{header} F{at} {attributes} (a) => (b) {{ {body} }}" for at, body in enumerate(bodies))
    return "\n".join([model(f"y = {call}"), *definitions])


def doubling(count, last):
    return calling(*(f"h = local.F{at + 1}(a) b = local.F{at + 1}(h)" for at in range(count)), last)


REFUSED = {
    "input's rank": (model("y = Neg(x)", ones(33)), r'"x" \(input\): .* 33 axes'),
    "result's rank": (model(f"{ints('a', *range(40))} y = Unsqueeze(x, a)"), r'"y" \(Unsqueeze\): .* 41 axes'),
    "constant's rank": (model(f"{ints('a', *[1] * 100)} y = ConstantOfShape(a)"), r"\(ConstantOfShape\): .* 100 axes"),
    "doubling rank": (model(chain("{b} = Gather({a}, {a})", 40), "int64[1, 1]"), r'"t5" \(Gather\): .* 33 axes'),
    "expansion's rank": (model(f"{ints('a', *[2] * 17)} y = Tile(x, a)", ones(17)), r"\(Tile\): .* 34 axes"),
    "input's size": (model("y = Neg(x)", f"float[0, {2**62}, {2**62}]"), "too large"),
    "constant's size": (model(f"{ints('a', 2**62, 2**62)} y = ConstantOfShape(a)"), "too large"),
    "squared size": (model(chain("s{at} = Shape({a}) {b} = Tile({a}, s{at})", 60), "float[2]"), "too large"),
    "neighbours": (
        model(f'{ints("s", *[1] * 13, 12)} g = ConstantOfShape(s) y = GridSample<mode = "cubic">(x, g)', ones(14)),
        "1024 neighbours",
    ),
    "loops": (model(in_loops("Neg(x)", 9)), "loops nest more than 8"),
    "branches": (
        calling(*(f"{CONDITION} b = {in_branches(call, 20)}" for call in ("local.F1(a)", "Abs(a)"))),
        "nest more than 32",
    ),
    "deep calls": (calling(*(f"b = local.F{at + 1}(a)" for at in range(70)), "b = Neg(a)"), "nest more than 64"),
    "many calls": (doubling(40, "b = Neg(a)"), "expand to more"),
    "copied weights": (doubling(15, f"{ints('w', *range(50_000))} b = Neg(a)"), "expand to more"),
    "cycle": (calling("b = local.F1(a)", "b = local.F0(a)"), "call themselves"),
    "cycle in an attribute": (
        calling(f"{CONDITION} b = {BRANCHES}", attributes="<k: graph = z () => (float[] p) { p = local.F0(x) }>"),
        "nest more than 64",
    ),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_a_model_beyond_a_limit_is_refused(text, message):
    with pytest.raises((UnsupportedError, ModelError), match=message):
        graph_of(text)


def test_a_graph_that_doubles_as_it_is_passed_on_is_refused(monkeypatch):
    monkeypatch.setattr(functions, "NODE_LIMIT", 1000)
    calls = (f"{CONDITION} b = local.F{at + 1}<k = z () => (float[] p) {{ p = {BRANCHES} }}>(a)" for at in range(28))
    with pytest.raises(UnsupportedError, match="expand to more"):
        graph_of(calling(*calls, "b = Neg(a)", attributes="<k>", call="local.F0<k = z () => (float[] x) {}>(x)"))


def test_a_sparse_tensor_cannot_claim_a_huge_shape():
    proto = onnx.load_from_string(model_bytes(model("y = Add(x, w)")))
    parts = numpy_helper.from_array(np.float32([7]), "w"), numpy_helper.from_array(np.int64([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**30]))
    with pytest.raises(UnsupportedError, match="too large"):
        read(proto.SerializeToString())


def test_the_greatest_rank_runs():
    x = floats(2, *[1] * 30, 3)
    graph = graph_of(model("t = Transpose(x) y = Add(t, t)", f"float{list(x.shape)}"))
    assert_same(evaluate(graph, {"x": x})["y"], 2 * x.T)
    assert_same(netkiln.compile(graph).run({"x": x})["y"], 2 * x.T)


@pytest.mark.parametrize(
    "body",
    [
        f"{ints('a', 2**59, 1)} y = Expand(x, a)",
        f"{ints('a', FAR, FAR)} y = Pad(x, a)",
        chain("s{at} = Shape({a}) {b} = Tile({a}, s{at})", 4),
    ],
    ids=["expand", "pad", "tile"],
)
def test_a_size_that_overflows_stops_the_run(body):
    with pytest.raises(InputError, match=r"64 bits|GiB of memory"):
        netkiln.compile(graph_of(model(body))).run({"x": floats(64)})


def test_the_reference_evaluator_reports_a_lack_of_memory():
    with pytest.raises(InputError, match="more memory"):
        evaluate(graph_of(model(f"{ints('a', 2**52, 1)} y = Expand(x, a)")), {"x": floats(64)})


@pytest.mark.parametrize(("start", "stop", "step"), [(1, 9, FAR), (-1, -9, -FAR - 1)])
def test_the_longest_step_takes_one_element(start, stop, step):
    body = f"{ints('s', start)} {ints('e', stop)} {ints('a', 0)} {ints('k', step)} y = Slice(x, s, e, a, k)"
    assert_same(netkiln.compile(graph_of(model(body))).run({"x": floats(5)})["y"], floats(5)[[start]])


@pytest.mark.parametrize(("start", "stop"), [(2, FAR), (1, -1), (0, -2)])
def test_residual_layers_that_crop_keep_a_plain_size(start, stop):
    constants = (
        f"{ints('s', start)} {ints('e', stop)} {ints('a', 2)} w = Constant<value = float[1, 1, 3] {{1, -2, 1}}>()"
    )
    layers = chain("c{at} = Conv({a}, w) s{at} = Slice({a}, s, e, a) {b} = Max(c{at}, s{at})", 40)
    text, inputs = model(f"{constants} {layers}", "float[1, 1, n]"), {"x": floats(1, 1, 90)}
    graph = graph_of(text)
    assert graph.outputs["y"].shape[2] == ir.symbol("n") - 80
    assert_same(evaluate(graph, inputs)["y"], *expected(model_bytes(text), inputs))


def test_a_size_whose_formula_keeps_doubling_gets_a_name():
    crops = chain("{b} = Slice({a}, s, e)", 9)
    graph, x = graph_of(model(f"{ints('s', 1)} {ints('e', FAR)} {crops}")), floats(12)
    assert_same(evaluate(graph, {"x": x})["y"], x[9:])
    assert not ir.dims.is_long(graph.outputs["y"].size)
    compiled = netkiln.compile(graph)
    assert_same(compiled.run({"x": x})["y"], x[9:])
    assert compiled.run({"x": x[:7]})["y"].shape == (0,)


def test_a_long_recipe_is_copied_into_a_branch():
    recipe = chain("{b} = Max({a}, {a})", 1100, "ConstantOfShape<value = float[1] {3}>(s)").replace(" y =", " a =")
    graph = graph_of(
        model(f"{ints('s', 2000)} {recipe} c = Cast<to = 9>(x) y = {in_branches('Abs(a)', 1)}", "float[1]")
    )
    assert evaluate(graph, {"x": np.float32([0])})["y"].tolist() == [-3] * 2000


def test_sizes_are_read_through_a_long_chain():
    reshapes = chain("u{at} = Unsqueeze({a}, z) {b} = Squeeze(u{at}, z)", 600, last="ConstantOfShape")
    graph = graph_of(model(f"{ints('z', 0)} {reshapes}", "int64[2]"))
    assert evaluate(graph, {"x": np.int64([2, 3])})["y"].shape == (2, 3)
