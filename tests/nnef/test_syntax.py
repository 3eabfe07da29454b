"""Expressions and fragments, and the limits on them."""

import numpy as np
import pytest
from support.nnef_models import KHRONOS, TRACT, assert_agree, by_khronos, by_netkiln, floats, write_model

import netkiln
from netkiln import errors
from netkiln.formats.nnef import evaluator

INPUTS = {"x": floats(2, 3)}


def fragment(body, parameters=""):
    return f"{KHRONOS} fragment f(x: tensor<scalar>{parameters}) -> (y: tensor<scalar>) {{ {body} }}"


@pytest.mark.parametrize(
    "body",
    [
        "y = 1.0 + x * 2.0 ^ 3.0 ^ 0.5 - x / 4.0 / 2.0;",
        "y = -x + 1.0;",
        "y = -x if false else x * 2.0;",
        "y = x * scalar(7 / 2 + (0 - 7) / 2 + 2 ^ 3 + integer(2.9));",
        "a = [1.0, 2.0, 4.0, 8.0]; b = a[1:] + a[:1] * 2; y = x * b[2] + scalar(length_of(b));",
        "a, b = (2.0, x); [c, d] = [b, b * a]; y = c - d;",
        "a = [for i in range_of([5, 6, 7]), k in [3.0, 5.0, 7.0] if i != 1 yield x * k]; y = concat(a, axis = 1);",
        "y = x * scalar(length_of('ab' + 'cde'));",
    ],
)
def test_expression(body, tmp_path):
    model = write_model(tmp_path, "y = f(x);", INPUTS, fragment(body))
    assert_agree(by_netkiln(model, INPUTS), by_khronos(model, INPUTS, ["f"]))


def test_logic(tmp_path):
    """Khronos' parser aborts on this."""
    body = "y = x if (2 in [1, 2]) && !(1 > 2 || 'a' == 'b' || (3 in [1, 2])) else x * 0.0;"
    model = write_model(tmp_path, body, INPUTS)
    assert_agree(by_netkiln(model, INPUTS), [INPUTS["x"]])


def test_a_long_sum_does_not_nest(tmp_path):
    model = write_model(tmp_path, f"y = x * ({' + '.join(['1.0'] * 3000)});", INPUTS)
    assert_agree(by_netkiln(model, INPUTS), [INPUTS["x"] * 3000])


def test_sizes_that_are_formulas_over_symbols(tmp_path):
    (tmp_path / "graph.nnef").write_text(
        "\ufeffversion 1.0; extension tract_symbol 🎯0;"
        'graph g(i"a.b", c) -> (y) { i"a.b" = external(shape = [(-1 + (4 * 🎯0))]); c = external(shape = [🎯0 + 1]);'
        'y = concat([slice(i"a.b", axes = [0], begin = [0], end = [🎯0]), c], axis = 0); }'
    )
    assert_agree(by_netkiln(tmp_path, {"a.b": floats(7), "c": floats(3)}), [np.r_[floats(7)[:2], floats(3)]])
    with pytest.raises(errors.InputError, match="size"):
        by_netkiln(tmp_path, {"a.b": floats(7), "c": floats(4)})


DOUBLING = "y = f(x, n = n - 1) + f(x, n = n - 1) if n > 0 else x;"


@pytest.mark.parametrize(
    ("heading", "body", "message"),
    [
        ("", "y = relu(x)", r'line 7: expected ";"'),
        ("", "y = relu(x, 'a);", "line 6: a string is not closed"),
        ("", "y = relu(z);", r'node "y" \(relu\): "z" is not defined'),
        ("", "a = relu(y); y = relu(a);", '"y" is not defined'),
        ("", "y = relu(external(shape = [2]));", "external must be a whole statement"),
        ("", "y = concat(copy_n(x, times = 20000), axis = 0);", "the limit is 10000"),
        ("", "z = x;", 'does not assign its result "y"'),
        ("", "y = softmax(x, axis = 1);", 'cannot take the argument "axis"'),
        ("", "y = softmax(x, axes = 'a');", "\"axes\" of softmax: 'a' is not an array"),
        ("", "y = transpose(x);", 'lacks the argument "axes"'),
        ("", "y = x * scalar(1 / 0);", "divided by zero"),
        ("", f"y = {'(' * 5000}x{')' * 5000};", "nests more than"),
        ("", f"y = {'-' * 5000}x;", "nests more than"),
        ("", f"y = [1]{'[0:]' * 5000};", "nest more than"),
        ("", "y = concat([x] * 1000000000, axis = 0);", "the limit is"),
        ("", "a = [1]; " + "a = [a]; " * 100, "nests more than"),
        ("", "a = 'ab'; " + "a = a + a; " * 100, "steps to expand"),
        ("", "a = 9; " + "a = a ^ a; " * 100, "too large"),
        ("", "y = constant(shape = [100000000000, 100000000000], value = [0.0]);", "too large"),
        (TRACT + "extension tract_symbol S;", "y = reshape(x, shape = [S]);", "unknown size S"),
        (fragment("y = f(x);"), "y = f(x);", "nest more than"),
        (
            fragment("y = h(x);") + "fragment h(x: tensor<scalar>) -> (y: tensor<scalar>) { y = f(x); }",
            "y = f(x);",
            "nest more than",
        ),
        (fragment(DOUBLING, ", n: integer"), "y = f(x, n = 40);", "steps to expand"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_text_is_refused_with_its_cause(heading, body, message, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "BASE_STEPS", 20_000)
    with pytest.raises(netkiln.Error, match=message):
        netkiln.load(write_model(tmp_path, body, INPUTS, heading))


def test_the_entries_of_graph_quant_share_the_limit_on_work(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "BASE_STEPS", 20_000)
    names = [f"w{at}" for at in range(50)]
    body = "".join(f"{name} = variable(shape = [1], label = 'w');" for name in names) + "y = x;"
    model = write_model(tmp_path, body, INPUTS, w=np.uint8([1]))
    entry = ": linear_quantize(min = 0.0, max = scalar(length_of([0] * 5000)), bits = 8);"
    (model / "graph.quant").write_text("".join(name + entry for name in names))
    with pytest.raises(errors.ModelError, match="steps to expand"):
        netkiln.load(model)
