import numpy as np
import pytest
from support.compiled import trace
from support.single_nodes import Fixed
from support.symbolic_nodes import check_symbolic, normal, run_symbolic, save_symbolic

import netkiln
from netkiln import ir
from netkiln.ops.resize import Resize, scaled_size

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def scales(*factors):
    return Fixed(np.float32([1, 1, *factors]))


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_scales(tmp_path, mode, coordinates):
    inputs = [normal(2, 3, 7, 10), None, scales(2, 0.7)]
    check_symbolic(tmp_path, "Resize", inputs, mode=mode, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_roundings_of_whole_factors(tmp_path, rounding, coordinates):
    inputs = [(normal(1, 2, 3, 5) * 50).astype(np.int8), None, scales(3, 4)]
    check_symbolic(tmp_path, "Resize", inputs, nearest_mode=rounding, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("antialias", [0, 1])
def test_sizes_that_arrive_at_run_time(tmp_path, mode, antialias):
    inputs = [normal(1, 2, 13, 6), None, None, np.array([4, 11])]
    check_symbolic(tmp_path, "Resize", inputs, static=[(3, 0)], mode=mode, antialias=antialias, axes=[2, 3])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "version", "factor"), [("Upsample", 9, 1.5), ("Resize", 10, 0.6)])
def test_old_opsets(tmp_path, op_type, version, factor, mode):
    check_symbolic(tmp_path, op_type, [normal(1, 2, 5, 9), scales(2, factor)], version=version, mode=mode)


def test_scales_as_an_attribute(tmp_path):
    check_symbolic(tmp_path, "Upsample", [normal(1, 2, 3, 4)], version=7, scales=[1.0, 1.0, 2.0, 2.5])


def test_interpolated_integers_round_and_saturate(tmp_path):
    x = np.uint8([[[[0, 0, 255, 255]]]])
    (y,) = run_symbolic(tmp_path, "Resize", [x, None, scales(1, 2)], mode="cubic")
    np.testing.assert_array_equal(y.ravel(), np.uint8([0, 0, 0, 58, 197, 255, 255, 255]), strict=True)


def test_constant_scales_give_formulas(tmp_path):
    path, _ = save_symbolic(tmp_path, "Resize", [normal(1, 2, 4, 4), None, scales(2, 0.75)], mode="linear")
    graph = netkiln.load(path)
    batch, channels, height, width = graph.inputs["x0"].shape
    assert graph.outputs["y0"].shape == (batch, channels, 2 * height, 3 * width // 4)


def test_a_formula_agrees_with_the_float32_product():
    size, sizes = ir.symbol("n"), np.arange(3000)
    for scale in np.float32([p / q for q in (3, 7, 10, 41) for p in (1, 2, 7, 13)]):
        with ir.Builder():
            formula = scaled_size(size, ir.constant(scale))
        if formula.symbols == {size}:
            got = [ir.dims.substitute(formula, {size: int(n)}) for n in sizes[::7]]
            np.testing.assert_array_equal(got, np.floor(sizes[::7].astype(np.float32) * scale))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_axis_that_keeps_its_size_keeps_its_infinities(mode):
    x = np.float32([[1, np.inf, 3], [4, 5, -np.inf]])
    graph = trace(lambda x: Resize((0, 1), (2, 3), mode)(x), x=(2, 3))
    np.testing.assert_array_equal(netkiln.compile(graph).run({"x": x})["y0"], x)
