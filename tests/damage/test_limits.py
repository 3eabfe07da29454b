"""Short models that ask for a great deal, or make no sense."""

import numpy as np
import onnx
import pytest

import netkiln
from netkiln import ir
from netkiln.build import trace
from netkiln.ops.normalization import Softmax

ONES = "s = Constant<value_ints=[2000000000]>() c = ConstantOfShape<value=int64[1]{1}>(s)"


def saved(folder, body):
    header = '<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), path := folder / "model.onnx")
    return path


@pytest.mark.parametrize(
    "expression",
    [
        "x + 9**9**9",
        "x + 1 / 0",
        "f32([0] * 10**10)",
        "i8(1000)",
        "-" * 100_000 + "x",
        f"iota(size={' * '.join(f'(a{at} + b{at})' for at in range(30))})",
    ],
    ids=lambda text: text[:20],
)
def test_text_that_cannot_be_evaluated_is_refused(expression):
    with pytest.raises(netkiln.Error):
        ir.parse(f"graph(x: f32[n]) -> y:\n    y = {expression}")


@pytest.mark.parametrize(
    "use", ["y = Reshape(x, c)", "y = Unsqueeze(x, c)", "d = Add(c, c) e = ReduceMax(d) y = Unsqueeze(x, e)"]
)
def test_a_huge_constant_is_not_computed(use, tmp_path):
    with pytest.raises(netkiln.Error, match=r"too large|too long"):
        netkiln.load(saved(tmp_path, f"{ONES} {use}"))


def test_size_arithmetic_too_long_to_fold_is_done_at_run_time(tmp_path):
    squares = " ".join(f"t{at} = Sub(s{at}, one) s{at + 1} = Mul(t{at}, t{at})" for at in range(20))
    path = saved(tmp_path, f"s0 = Shape(x) one = Constant<value_ints=[1]>() {squares} y = Cast<to=1>(s20)")
    assert netkiln.compile(path).run({"x": np.zeros(1, np.float32)})["y"] == 1


@pytest.mark.parametrize("header", ["x: f32 - 1", r"`\Uffffffff`: f32[1]"])
def test_a_senseless_input_is_refused(header):
    with pytest.raises(netkiln.Error):
        ir.parse(f"graph({header}) -> ():\n    pass")


def test_text_may_have_a_byte_order_mark_crlf_and_any_names():
    graph = ir.parse("\ufeffgraph(größe: f32[n]) -> 結果:\r\n    結果 = größe + 1\r\n")
    assert (list(graph.inputs), list(graph.outputs)) == (["größe"], ["結果"])


def test_text_is_never_run(tmp_path):
    with pytest.raises(netkiln.Error, match="no operator"):
        ir.parse(f"graph() -> y:\n    y = open({str(tmp_path / 'marker')!r}, 'w')")
    assert not list(tmp_path.iterdir())


def test_an_operator_whose_name_is_not_text_is_refused(tmp_path):
    path = saved(tmp_path, "t = First(x) y = Other(t)")
    path.write_bytes(path.read_bytes().replace(b"Other", b"\xffther"))
    with pytest.raises(netkiln.Error, match="not UTF-8"):
        netkiln.load(path)


def test_labels_that_are_not_text_are_kept_but_such_an_input_is_refused(tmp_path):
    text = '<ir_version: 9, opset_import: ["": 18], metadata_props: ["QQ": "QQ"]> QQ (float[QQ] ZZ) => (float[] y)'
    content = onnx.parser.parse_model(f"{text} {{ QQ = Neg(ZZ) y = Exp(QQ) }}").SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(content.replace(b"QQ", b"\xffQ"))
    for name in ("copy.json", "copy.onnx"):
        netkiln.save(netkiln.load(path), tmp_path / name)
        assert netkiln.load(tmp_path / name).metadata["\\xffQ"] == "\\xffQ"
    assert netkiln.compile(path).run({"ZZ": np.zeros(1, np.float32)})["y"] == 1
    path.write_bytes(content.replace(b"ZZ", b"\xffZ"))
    with pytest.raises(netkiln.Error, match="not UTF-8"):
        netkiln.load(path)


def test_attention_with_no_heads_compiles():
    def attend(q, k):
        return Softmax((3,))(q @ k.swapaxes(2, 3)) @ k

    x = np.zeros((2, 0, 3, 4), np.float32)
    model = netkiln.compile(trace(attend, q="f32[2, 0, 3, 4]", k="f32[2, 0, 3, 4]"))
    assert model.run({"q": x, "k": x})["output"].shape == x.shape
