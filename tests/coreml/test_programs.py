"""ML Programs that coremltools builds here, for what the stored cases leave out."""

import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry
from PIL import Image
from support.coreml import converted, ct, predict, random
from typer.testing import CliRunner

import netkiln
from netkiln.cli import app
from netkiln.formats.coreml.table import TABLE
from netkiln.reference import evaluate

TARGETS = {15: ct.target.iOS15, 16: ct.target.iOS16, 17: ct.target.iOS17, 18: ct.target.iOS18, 26: ct.target.iOS26}


@pytest.mark.parametrize("opset", TARGETS)
def test_every_public_operator_has_a_row(opset):
    public = [name for name, forms in SSAOpRegistry.core_ops.items() if min(forms) <= TARGETS[opset] and name[0] != "_"]
    assert len(public) > 150
    assert [name for name in public if TABLE.reader(name, opset) is None] == []


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def updated(x, key, value):
    x = x.copy()
    x[key] = value
    return x


X, IMAGE, ROWS = random(3, 4, 5), random(2, 3, 4, 6), np.int32([[4, 0], [1, 1], [2, 3]])
BLOCKS = np.pad(IMAGE, [(0, 0), (0, 0), (1, 1), (0, 0)])
BATCHED = np.concatenate([BLOCKS[:, :, i::2, j::3] for i in range(2) for j in range(3)])
PAIR, RAMP = np.float32([[[[0, 1]]]]), np.arange(20, dtype="f").reshape(1, 1, 4, 5)
SAMPLING = {"padding_mode": "constant", "padding_value": 0.0, "sampling_mode": "bilinear", "align_corners": True}

FORMULAS = {
    "band_part": (lambda x: mb.band_part(x=x, lower=1, upper=2), [X], np.triu(np.tril(X, 2), -1)),
    "gather by batch": (
        lambda x, at: mb.gather(x=x, indices=at, axis=2, batch_dims=1),
        [X, ROWS],
        np.stack([x[:, at] for x, at in zip(X, ROWS, strict=True)]),
    ),
    "gather_nd by batch": (
        lambda x: mb.gather_nd(x=x, indices=ROWS[:, ::-1] % 4, batch_dims=1),
        [X],
        X[range(3), ROWS[:, 1] % 4, ROWS[:, 0] % 4],
    ),
    "slice_update": (
        lambda x, y: mb.slice_update(x=x, update=y, begin=[1, 0, 1], end=[3, 4, 5], stride=[1, 3, 2]),
        [X, random(2, 2, 2)],
        updated(X, np.s_[1:3, ::3, 1::2], random(2, 2, 2)),
    ),
    "slice from data": (
        lambda x, begin: mb.slice_by_size(x=x, begin=begin, size=[2, -1, 1]),
        [X, np.int32([1, 2, 3])],
        X[1:3, 2:, 3:4],
    ),
    "reshape from data": (lambda x, shape: mb.reshape(x=x, shape=shape), [X, np.int32([-1, 0])], X.reshape(12, 5)),
    "reshape_like": (
        lambda x, y: mb.reshape_like(x=x, ref_tensors=[y, x], begins=[1, 2], ends=[3, 0], end_masks=[False, True]),
        [X, random(1, 2, 6)],
        X.reshape(2, 6, 5),
    ),
    "scatter by division": (
        lambda x: mb.scatter(data=x, indices=[1, 1], updates=np.full((3, 2, 5), 2, "f"), axis=1, mode="div"),
        [X],
        updated(X, np.s_[:, 1], X[:, 1] / 4),
    ),
    "sliding_windows": (
        lambda x: mb.sliding_windows(x=x, axis=1, size=2, stride=2),
        [X],
        X.reshape(3, 2, 2, 5),
    ),
    "space_to_batch": (
        lambda x: mb.space_to_batch(x=x, block_shape=[2, 3], paddings=[[1, 1], [0, 0]]),
        [IMAGE],
        BATCHED,
    ),
    "batch_to_space": (lambda x: mb.batch_to_space(x=x, block_shape=[2, 3], crops=[[1, 1], [0, 0]]), [BATCHED], IMAGE),
    "crop": (lambda x: mb.crop(x=x, crop_height=[1, 0], crop_width=[2, 1]), [IMAGE], IMAGE[:, :, 1:, 2:5]),
    "offset corners": (
        lambda x: mb.resize_bilinear(x=x, target_size_width=5, sampling_mode="OFFSET_CORNERS"),
        [PAIR],
        [[[[0.1, 0.3, 0.5, 0.7, 0.9]]]],
    ),
    "aligned centre": (lambda x: mb.resize_bilinear(x=x, sampling_mode="ALIGN_CORNERS"), [PAIR], [[[[0.5]]]]),
    "resize": (lambda x: mb.resize(x=x, shape=[9, 0, 5], resized_dims=np.uint32(2)), [PAIR], [[[[0, 0.4, 0.8, 1, 1]]]]),
    "nearest": (
        lambda x: mb.resize_nearest_neighbor(x=x, target_size_height=2, target_size_width=3),
        [RAMP],
        RAMP[:, :, [1, 3]][..., [0, 2, 4]],
    ),
    "affine": (
        lambda x: mb.affine(
            x=x,
            transform_matrix=np.float32([[-1, 0, 0, 0, 1, 0]]),
            output_height=4,
            output_width=6,
            coordinates_mode="normalized_minus_one_to_one",
            **SAMPLING,
        ),
        [IMAGE],
        IMAGE[..., ::-1],
    ),
    "centred box": (
        lambda x: mb.crop_resize(
            x=x,
            boxes=np.float32([[4, 1, 2, 2]]),
            target_height=2,
            target_width=3,
            box_coordinate_mode="CENTER_SIZE_WIDTH_FIRST",
            sampling_mode="ALIGN_CORNERS",
            pad_value=-1.0,
        ),
        [RAMP],
        [[[[3, 4, -1], [13, 14, -1]]]],
    ),
    "einsum": (
        lambda a, b: mb.einsum(values=(a, b), equation="chw,whr->chr"),
        [X, random(5, 4, 2)],
        np.einsum("chw,whr->chr", X, random(5, 4, 2)),
    ),
    "a mask of another float type": (
        lambda x: mb.scaled_dot_product_attention(query=x, key=x, value=x, attn_mask=np.float32([0, -1e9, -1e9, -1e9])),
        [X.astype(np.float16)],
        X.astype(np.float16)[:, [0, 0, 0, 0]],
    ),
    "l2_pool": (
        lambda x: mb.l2_pool(x=x, kernel_sizes=[2, 2], strides=[2, 2], pad_type="valid"),
        [IMAGE],
        np.sqrt((IMAGE**2).reshape(2, 3, 2, 2, 3, 2).sum((3, 5))),
    ),
    "an even window of channels": (
        lambda x: mb.local_response_norm(x=x, size=2, alpha=2.0, beta=1.0, k=1.0),
        [X],
        X / (1 + X**2 + np.pad(X**2, [(0, 0), (1, 0), (0, 0)])[:, :-1]),
    ),
    "a tie in a mirrored image": (
        lambda x: mb.resample(
            x=x,
            coordinates=np.float32([[[[6.5, 0], [2.25, 0], [-2, 0]]]]),
            coordinates_mode="unnormalized",
            **SAMPLING | {"padding_mode": "symmetric", "sampling_mode": "nearest"},
        ),
        [PAIR],
        [[[[0, 1, 1]]]],
    ),
    "softplus_parametric": (
        lambda x: mb.softplus_parametric(x=x, alpha=np.float32([1, 2, 3]), beta=np.float32([2, 2, 2])),
        [IMAGE],
        np.log1p(np.exp(2 * IMAGE)) * np.float32([1, 2, 3])[:, None, None],
    ),
    "quantize": (
        lambda x: mb.dequantize(input=mb.quantize(input=x, scale=0.01, output_dtype="int8"), scale=0.01),
        [X],
        np.clip(np.rint(X / np.float32(0.01)), -128, 127) * 0.01,
    ),
    "uint16": (lambda x: mb.cast(x=mb.cast(x=x, dtype="uint16"), dtype="int32"), [np.int32([70000])], [4464]),
    "sparse palette": (
        lambda x: mb.add(
            x=x,
            y=mb.constexpr_sparse_to_dense(
                **dict(
                    zip(
                        ("mask", "nonzero_data"),
                        mb.constexpr_lut_to_sparse(
                            indices_mask=np.array([[1, 0], [0, 1]], types.np_uint1_dtype),
                            indices_nonzero_data=np.array([1, 0], types.np_uint1_dtype),
                            lut=np.float32([1, 2, 3, 4]).reshape(1, 1, 2, 2),
                            vector_axis=0,
                        ),
                        strict=True,
                    )
                )
            ),
        ),
        [np.zeros((4, 2), "f")],
        [[3, 0], [4, 0], [0, 1], [0, 2]],
    ),
    "blocks on two axes": (
        lambda x: mb.add(
            x=x, y=mb.constexpr_blockwise_shift_scale(data=np.ones((4, 4), "i1"), scale=np.float32([[1, 2], [3, 4]]))
        ),
        [np.zeros((4, 4), "f")],
        np.kron([[1, 2], [3, 4]], np.ones((2, 2))),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_operators_follow_their_formulas(name, tmp_path):
    body, arrays, expected = FORMULAS[name]
    (actual,) = predict(converted(tmp_path, body, *arrays), *arrays)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_gru_with_the_reset_after_the_product(tmp_path):
    x, h, w, r, fed, given = random(3, 2, 4), random(2, 5), random(15, 4), random(15, 5), random(15), -random(15) / 2
    settings = {"weight_ih": w, "weight_hh": r, "bias": fed, "input_bias": given, "reset_after": True}
    _, actual = predict(converted(tmp_path, lambda x, h: mb.gru(x=x, initial_h=h, **settings), x, h), x, h)
    for step in x:
        (a_reset, a_new, a_update), (b_reset, b_new, b_update) = (
            np.split(step @ w.T + given, 3, 1),
            np.split(h @ r.T + fed, 3, 1),
        )
        update = sigmoid(a_update + b_update)
        h = (1 - update) * np.tanh(a_new + sigmoid(a_reset + b_reset) * b_new) + update * h
    np.testing.assert_allclose(actual, h, 1e-4, 1e-5)


def test_an_lstms_activations_have_their_standard_settings(tmp_path):
    x, w, zeros = random(1, 2, 4), random(20, 4), np.zeros((2, 5), "f")
    settings = {"recurrent_activation": "hard_sigmoid", "cell_activation": "linear", "activation": "scaled_tanh"}

    def body(x):
        return mb.lstm(x=x, initial_h=zeros, initial_c=zeros, weight_ih=w, weight_hh=random(20, 5), **settings)

    _, actual, _ = predict(converted(tmp_path, body, x), x)
    enter, _, leave, cell = np.split(x[0] @ w.T, 4, 1)
    enter, leave = (np.clip(0.2 * gate + 0.5, 0, 1) for gate in (enter, leave))
    np.testing.assert_allclose(actual, leave * np.tanh(enter * cell), 1e-4, 1e-5)


def test_boxes_of_different_classes_do_not_suppress_each_other(tmp_path):
    boxes, scores = np.float32([[[5, 5, 2, 2]] * 3]), np.float32([[[0.5, 0], [0, 0.7], [0.9, 0]]])

    def body(boxes, scores):
        settings = {"iou_threshold": 0.5, "score_threshold": 0.1, "max_boxes": 4, "per_class_suppression": True}
        return mb.non_maximum_suppression(boxes=boxes, scores=scores, **settings)

    *_, order, count = predict(converted(tmp_path, body, boxes, scores, target=ct.target.iOS15), boxes, scores)
    assert (order.tolist(), count.tolist()) == ([[2, 1, -1, -1]], [2])


def test_random_operators_have_their_statistics(tmp_path):
    def body(x):
        return (
            mb.random_uniform(shape=[4000], low=2.0, high=4.0),
            mb.random_normal(shape=[4000], mean=-1.0, stddev=3.0),
            mb.random_bernoulli(shape=[4000], prob=0.2),
            mb.random_categorical(x=x, mode="probs", size=4000),
        )

    chances = np.float32([[0.25, 0, 0.75]])
    draws = predict(converted(tmp_path, body, chances), chances)
    moments = [(y.mean(), y.std()) for y in draws]
    np.testing.assert_allclose(moments, [(3, 3**-0.5), (-1, 3), (0.2, 0.4), (1.5, 0.75**0.5)], 0.15)


def test_state_is_an_optional_input_and_an_output(tmp_path):
    @mb.program([mb.TensorSpec((2,), types.fp16), mb.StateTensorSpec((2,), types.fp16)], opset_version=ct.target.iOS18)
    def program(x, total):
        total = mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x))
        return mb.mul(x=total, y=np.float16(10), name="y")

    path, x = converted(tmp_path, program), np.float16([1, 2])
    model = netkiln.compile(path)
    first = model.run({"x": x})
    second = model.run({"x": x, "total": first["total"]})
    assert {name: y.tolist() for name, y in second.items()} == {"y": [20, 40], "total": [2, 4]}

    stateful = netkiln.compile(path, state="auto")
    assert [stateful.run({"x": x})["y"].tolist() for _ in range(2)] == [[10, 20], [20, 40]]
    assert stateful.state["total"].tolist() == [2, 4]
    stateful.reset()
    assert {name: y.tolist() for name, y in stateful.run({"x": x}).items()} == {"y": [10, 20]}


@pytest.mark.parametrize("flavour", ["mlprogram", "neuralnetwork"])
@pytest.mark.parametrize("labels", [["blue", "green", "red"], [30, 20, 10]])
def test_a_classifier_of_images(flavour, labels, tmp_path):
    pixels = np.broadcast_to(np.uint8([200, 100, 50]), (4, 6, 3))
    image = ct.ImageType("image", (1, 3, 4, 6), scale=0.01, bias=[0, 0.25, 0], color_layout=ct.colorlayout.BGR)
    options = {"inputs": [image], "classifier_config": ct.ClassifierConfig(labels), "flavour": flavour}
    model = netkiln.compile(
        converted(tmp_path, lambda image: mb.reduce_mean(x=image, axes=[2, 3]), IMAGE[:1], **options)
    )
    for given in (pixels, Image.fromarray(pixels).convert("RGBA")):
        answers = model.run({"image": given})
        label = answers.pop("classLabel")
        assert (label, type(label)) == (labels[2], type(labels[2]))
        assert list(answers.values()) == [pytest.approx(dict(zip(labels, [0.5, 1.25, 2], strict=True)))]


def test_grey_images_go_in_and_come_out(tmp_path):
    spec = ct.utils.load_spec(str(converted(tmp_path, lambda x: mb.mul(x=x, y=2.0), PAIR)))
    for feature in (*spec.description.input, *spec.description.output):
        image = feature.type.imageType
        image.height, image.width, image.colorSpace = 1, 2, image.GRAYSCALE
    (path := tmp_path / "grey.mlmodel").write_bytes(spec.SerializeToString())
    (y,) = netkiln.compile(path).run({"x": Image.fromarray(np.uint8([[10, 200]]))}).values()
    assert (y.dtype, y.tolist()) == (np.uint8, [[[20], [255]]])


def test_enumerated_shapes_and_pipelines(tmp_path):
    first = converted(tmp_path / "first", lambda x: mb.add(x=x, y=X, name="y"), X)
    second = converted(tmp_path / "second", lambda y: mb.mul(x=y, y=X, name="z"), X)
    models = (ct.models.MLModel(str(path), skip_model_load=True) for path in (first, second))
    ct.utils.make_pipeline(*models).save(str(path := tmp_path / "both.mlpackage"))
    np.testing.assert_allclose(evaluate(netkiln.load(path), {"x": X})["z"], 2 * X * X)

    spec = ct.utils.load_spec(str(converted(tmp_path, lambda x: mb.relu(x=x), X)))
    for shape in ((3, 4, 5), (3, 7, 5)):
        spec.description.input[0].type.multiArrayType.enumeratedShapes.shapes.add(shape=shape)
    (path := tmp_path / "shapes.mlmodel").write_bytes(spec.SerializeToString())
    np.testing.assert_array_equal(predict(path, random(3, 7, 5))[0], np.maximum(random(3, 7, 5), 0))


def test_the_command_line_runs_and_converts_a_classifier(tmp_path):
    config = ct.ClassifierConfig(["a", "b", "c"])
    path = str(converted(tmp_path, lambda x: mb.softmax(x=x), random(1, 3), classifier_config=config))
    for arguments, shown in ((["run", path], "classLabel"), (["convert", path, str(tmp_path / "m.json")], "within")):
        result = CliRunner().invoke(app, arguments)
        assert (result.exit_code, shown in result.output) == (0, True)
