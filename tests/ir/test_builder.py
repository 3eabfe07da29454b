import itertools

import numpy as np
import pytest

from netkiln import Error, ir
from netkiln.reference import evaluate

n, m = ir.symbol("n"), ir.symbol("m")


def build(function, **shapes):
    with ir.Builder() as builder:
        inputs = [builder.input(name, ir.TensorType(ir.F32, shape)) for name, shape in shapes.items()]
        return builder.finish({"y": function(*inputs)})


def run(graph, **inputs):
    """The result, which a replay into primitives must give too."""
    inputs = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
    result = evaluate(graph, inputs)["y"]
    np.testing.assert_array_equal(evaluate(ir.expand(graph), inputs)["y"], result)
    return result


def test_shape_arithmetic_folds_away():
    def function(x):
        shape = ir.dims_value(x.shape)
        wanted = ir.where(ir.equal(shape, -1), 1, shape) * ir.constant([2, 1]) // ir.constant([1, 2])
        return x.reshape(*wanted.known_dims())

    graph = build(function, x=(n, 6))
    assert [node.op.name for node in graph.nodes] == ["reshape"]
    assert graph.outputs["y"].shape == (2 * n, 3)


def test_required_equalities_unify_and_are_checked():
    graph = build(lambda x, w: x @ w, x=(2, n), w=(m, m))
    assert graph.inputs["x"].shape[1] is graph.inputs["w"].shape[0]
    np.testing.assert_array_equal(run(graph, x=np.ones((2, 3)), w=np.eye(3)), np.ones((2, 3)))
    with pytest.raises(Error, match="inner sizes are 4 and 3"):
        run(graph, x=np.ones((2, 4)), w=np.eye(3))


def test_two_symbols_may_broadcast_unless_assumed_equal():
    graph = build(lambda x, z: x + z, x=(n,), z=(m,))
    np.testing.assert_array_equal(run(graph, x=[1], z=[1, 2]), [2, 3])
    assert ir.rebuild(graph, optimistic=True).outputs["y"].shape in [(n,), (m,)]


def test_a_size_may_depend_on_data():
    graph = build(lambda x: ir.iota(ir.size_of((x > 0).astype(ir.I64).sum()) + 1), x=(n,))
    np.testing.assert_array_equal(run(graph, x=[1, -1, 2]), [0, 1, 2])


def test_a_carried_value_may_grow():
    def function(x):
        def body(i, grown):
            return ir.Step([ir.concat([grown, x * i.astype(ir.F32)])], goes_on=grown.sum() < 5)

        return ir.loop(10, [x], body)[0].reshape(-1, n)

    np.testing.assert_array_equal(run(build(function, x=(n,)), x=[1, 2]), [[1, 2], [0, 0], [1, 2], [2, 4]])


def test_branches_may_differ_in_size():
    graph = build(lambda x: ir.cond(x.sum() > 0, lambda: [x[1:]], lambda: [-x[::-1]])[0], x=(n,))
    np.testing.assert_array_equal(run(graph, x=[1, 2]), [2])
    np.testing.assert_array_equal(run(graph, x=[1, -2]), [2, -1])


def test_branches_nest_only_so_deep():
    def nested(x, depth):
        return ir.cond(x.sum() > depth, lambda: [nested(-x, depth - 1)], lambda: [x])[0] if depth else x

    assert run(build(lambda x: nested(x, 32), x=(n,)), x=[40]) == -40
    with pytest.raises(Error, match="nest more than 32 deep"):
        build(lambda x: nested(x, 33), x=(n,))


@pytest.mark.parametrize("size", [-1, 1.5, "n"])
def test_an_inputs_size_is_a_count_or_a_symbol(size):
    with pytest.raises(Error, match=r'"x".*must be names or counts'):
        build(lambda x: x, x=(size,))


def test_a_slice_has_pythons_size():
    bounds = [None, -9, -2, -1, 0, 1, 3, 9]
    for start, stop, step in itertools.product(bounds, bounds, [-2, -1, 1, 3]):
        span = ir.Slice(0, start, stop, step).span(n - 2)
        for size in range(6):
            first, count = (ir.dims.substitute(dim, {n: size + 2}) for dim in span)
            assert range(first, first + count * step, step) == range(size)[start:stop:step]


def test_a_large_constant_stays_a_recipe():
    weights = np.arange(4000, dtype=np.float32).reshape(40, 100)
    value = build(lambda: ir.constant(weights).transpose() * 2).outputs["y"]
    assert isinstance(value.op, ir.Mul)
    np.testing.assert_array_equal(value.constant(), weights.T * 2)
