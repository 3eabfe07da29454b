import numpy as np
import pytest
from support.graphs import awkward_graph, awkward_inputs, expected_awkward_outputs

import netkiln
from netkiln import ir, reference


def test_a_graph_prints_one_node_a_line():
    graph = netkiln.build.trace(lambda x: netkiln.build.Gelu("tanh")(x[1:] * 2), x="f32[n, 3]")
    assert str(graph).splitlines() == [
        "graph(x: f32[n, 3]) -> output:",
        "    t1: f32[n - min(1, n), 3] = slice(x, axis=0, start=1)",
        "    t2: f32[n - min(1, n), 3] = mul(t1, f32(2.0))",
        "    output: f32[n - min(1, n), 3] = gelu(t2, mode='tanh')  # output (Gelu)",
    ]


def test_the_text_parses_back_to_the_same_answers():
    graph = awkward_graph()
    again = ir.parse(ir.show(graph, most=None))
    assert [(n.op.name, n.compute) for n in again.walk()] == [(n.op.name, n.compute) for n in graph.walk()]
    assert again.declared == graph.declared
    np.testing.assert_equal(reference.evaluate(again, awkward_inputs()), expected_awkward_outputs())


def test_large_constants_are_left_out_and_supplied_by_name():
    weights = np.arange(100, dtype=np.float32)
    text = str(netkiln.build.trace(lambda x: x + netkiln.build.named("w", ir.constant(weights)), x="f32[100]"))
    assert "w: f32[100] = ..." in text
    assert reference.evaluate(ir.parse(text, {"w": weights}), {"x": weights})["output"][-1] == 198
    with pytest.raises(netkiln.Error, match=r'line 2: .*"w" is not defined'):
        ir.parse(text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = nonsense(x)", 'no operator is called "nonsense"'),
        ('y = reduce(x, kind="avg", axes=[0])', "Reduce.kind cannot be 'avg'"),
        ('y = reduce(x, kind="sum", axes=[0], keep_dims="no")', "Reduce.keep_dims cannot be 'no'"),
        ("y = x +", "line 2: invalid syntax"),
        ("y = transpose(x, shape=[1])", "shape"),
        ("y = x @ x", "inner sizes"),
        ("y = __import__('os')", "no operator"),
    ],
)
def test_bad_text_gets_its_line_and_cause(line, message):
    with pytest.raises(netkiln.Error, match=message):
        ir.parse(f"graph(x: f32[2, 3]) -> y:\n    {line}")
