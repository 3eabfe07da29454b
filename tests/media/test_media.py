"""Pictures and sounds reach a model as the numbers that the options describe."""

import json
import wave

import numpy as np
import pytest
from PIL import Image
from support.commands import command

import netkiln
from netkiln.build import trace
from netkiln.errors import InputError
from netkiln.media import Preprocessing, Target, read_media
from netkiln.quantize import Media, quantize

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)[None]


def read(path, shape, dtype="float32", **options):
    arrays = [array for _, array in read_media(path, Target("x", np.dtype(dtype), shape), Preprocessing(**options))]
    return arrays[0] if len(arrays) == 1 else arrays


def saved(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def recorded(path, samples, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return path


def echo(path, **types):
    netkiln.save(trace(lambda **inputs: {"y": inputs["x"] * 2}, **types), path)
    return path


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "expected"),
    [
        ((None, 3, None, None), "float32", {}, PLANES / 255),
        ((1, 6, 10, 3), "float32", {"mean": 127.5, "scale": 127.5}, PIXELS[None] / 127.5 - 1),
        ((6, 10, 3), "float32", {"channel_order": "bgr", "mean": (1, 2, 3)}, PIXELS[..., ::-1] - np.array([1, 2, 3])),
        ((2, 3, 6, 10), "uint8", {}, PLANES.repeat(2, 0)),
        ((1, 6, 10, 3), "int8", {}, PIXELS[None].astype(int) - 128),
        ((None,) * 4, "float32", {"layout": "nhwc", "scale": 1}, PIXELS[None]),
        ((1, 3, 6, 6), "uint8", {"resize": "crop"}, PLANES[..., 2:8]),
        ((1, 3, None, None), "uint8", {"resize": "pad", "size": 10}, np.pad(PLANES, [(0, 0), (0, 0), (2, 2), (0, 0)])),
    ],
)
def test_a_picture_takes_the_inputs_form(tmp_path, shape, dtype, options, expected):
    got = read(saved(tmp_path / "a.png"), shape, dtype, **options)
    np.testing.assert_allclose(got, expected.astype(dtype), atol=1e-6, strict=True)


def test_one_fixed_side_keeps_the_proportions(tmp_path):
    assert read(saved(tmp_path / "a.png"), (1, 3, 12, None)).shape == (1, 3, 12, 20)


def test_unusual_files_read_like_clean_ones(tmp_path):
    grey, turned = PIXELS[..., 0], Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    cases = [
        (saved(tmp_path / "alpha.PNG", np.dstack([PIXELS, grey])), PIXELS),
        (saved(tmp_path / "turned.png", np.rot90(PIXELS), exif=turned), PIXELS),
        (saved(tmp_path / "grey.png", grey), np.dstack([grey] * 3)),
        (saved(tmp_path / "deep.png", grey.astype(np.uint16) * 257), np.dstack([grey] * 3)),
        (saved(tmp_path / "flat.JPG", np.full((10, 6), 80, np.uint8), exif=turned), np.full((6, 10, 3), 80)),
    ]
    for path, expected in cases:
        np.testing.assert_array_equal(read(path, (None, None, 3), "uint8"), expected, path.name)


def test_a_config_gives_the_steps_and_options_override_it(tmp_path):
    steps = {"size": {"shortest_edge": 6}, "crop_size": 4, "image_mean": [0.5, 0.4, 0.3], "image_std": 0.25}
    (config := tmp_path / "preprocessor_config.json").write_text(json.dumps(steps))
    path, middle = saved(tmp_path / "a.png"), PIXELS[1:5, 3:7]
    expected = (middle / 255 - [0.5, 0.4, 0.3]) / 0.25
    np.testing.assert_allclose(read(path, (4, 4, 3), config=config), expected, atol=1e-6)
    np.testing.assert_array_equal(read(path, (4, 4, 3), config=config, mean=0, scale=1), middle)
    config.write_text(json.dumps(steps | {"do_thumbnail": True}))
    with pytest.warns(UserWarning, match="does not apply do_thumbnail"):
        read(path, (4, 4, 3), config=config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("ViT", {}), ("CLIP", {}), ("ConvNext", {"size": {"shortest_edge": 224}}), ("Detr", {}), ("MobileViT", {})],
)
def test_a_config_gives_what_its_own_processor_does(tmp_path, kind, settings):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    path = saved(tmp_path / "a.png", np.random.default_rng(1).integers(0, 256, (301, 450, 3), np.uint8))
    expected = processor(Image.open(path), return_tensors="np")["pixel_values"]
    got = read(path, (1, 3, None, None), config=tmp_path / "preprocessor_config.json")
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_sound_is_mixed_and_cut_into_pieces(tmp_path):
    samples = np.random.default_rng(0).integers(-30000, 30000, (10, 2))
    path = recorded(tmp_path / "a.WAV", samples)
    pieces = np.pad(samples.mean(1) / 32768, (0, 2)).reshape(3, 1, 4)
    np.testing.assert_allclose(read(path, (None, 4)), pieces, atol=1e-7)
    np.testing.assert_allclose(read(path, (None, 1, None), size=4), pieces[:, None], atol=1e-7)
    np.testing.assert_array_equal(read(path, (1, 2, None), "int16"), samples.T[None])


def test_a_sound_is_resampled(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    got = read(recorded(tmp_path / "a.wav", np.rint(tone(44100)[:, None] * 32768), 44100), (None,), sample_rate=16000)
    np.testing.assert_allclose(got[100:-100], tone(16000)[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("cut.png", (1, 3, 4, 4), {}, "cut.png: this is not a PNG or JPEG picture, or it is damaged"),
        ("text.wav", (1, 4), {}, "text.wav: this is not a WAV file"),
        ("absent.jpg", (1, 3, 4, 4), {}, "absent.jpg: cannot be read"),
        ("a.png", (1, 3, 4, 4), {"size": 5}, "a picture of 5 by 5 does not fit"),
        ("a.png", (1, 5, 7, 7), {}, "has 7 channels"),
        ("a.png", (None,) * 4, {}, "give the layout"),
        ("a.png", (1, 3, 4, 4), {"mean": (1, 2)}, "the mean has 2 numbers"),
        ("a.png", (1, 3, 4, 4), {"scale": 0}, "cannot be 0"),
        ("text.wav", (1, 80, 3000), {}, "does not take a waveform"),
    ],
)
def test_what_does_not_suit_is_named(tmp_path, name, shape, options, message):
    (tmp_path / "cut.png").write_bytes(saved(tmp_path / "a.png").read_bytes()[:100])
    (tmp_path / "text.wav").write_text("no sound")
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, shape, **options)


def test_run_takes_a_folder_and_counts_what_it_skips(tmp_path):
    model, folder = echo(tmp_path / "model.onnx", x="f32[1, 3, h, w]"), tmp_path / "photos"
    saved(folder / "a.PNG"), saved(folder / "cats/b.png", PIXELS[:3])
    for name in ("labels.txt", "._a.png"):
        (folder / name).write_text("no picture")
    (tmp_path / "preprocessor_config.json").write_text('{"rescale_factor": 0.5}')
    with pytest.warns(UserWarning, match="skipped 2 other files"):
        list(netkiln.media.data_files(folder))
    command("run", model, folder, "-o", tmp_path / "out.npz")
    outputs = np.load(tmp_path / "out.npz")
    assert list(outputs) == ["a.PNG/y", "cats/b.png/y"]
    np.testing.assert_array_equal(outputs["cats/b.png/y"], PLANES[:, :, :3])
    report = command("run", model, f"x={folder / 'a.PNG'}", "--mean", "1,2,3", "--scale", "2", "--json")
    assert report["outputs"]["y"]["first"] == (PIXELS[0, :6, 0] - 1.0).tolist()
    assert "--size" in command("run", model, folder, "--size", "big", status=2)


def test_run_takes_each_piece_of_a_sound(tmp_path):
    model = echo(tmp_path / "model.onnx", x="f32[1, 4]", other="f32[2]")
    report = command("run", model, recorded(tmp_path / "a.wav", np.arange(6)[:, None] * 4096), "--json")
    assert report["made_up_inputs"] == ["other"]
    firsts = {name: output["first"] for name, output in report["outputs"].items()}
    assert firsts == {"a.wav#0/y": [0, 0.25, 0.5, 0.75], "a.wav#1/y": [1, 1.25, 0, 0]}


@pytest.mark.filterwarnings("ignore:.*skipped 1 other file")
def test_files_calibrate_as_their_arrays_do(tmp_path):
    weights = np.random.default_rng(0).standard_normal((3, 2), np.float32)
    graph = trace(lambda gain, x: (x * gain) @ weights, gain="f32[1]", x="f32[1, 6, 10, 3]")
    netkiln.save(graph, model := tmp_path / "model.onnx")
    folder = saved(tmp_path / "photos/a.png").parent
    saved(folder / "b.png")
    np.save(folder / "labels.npy", [0, 1])
    expected = quantize(model, [{"x": (PIXELS[None] - 100.0) / 50, "gain": np.float32([2])}] * 2).parameters
    assert quantize(model, Media(folder, Preprocessing(mean=100, scale=50), {"gain": 2})).parameters == expected
    options = ["--data", folder, "--mean", 100, "--scale", 50]
    assert "--fill" in command("quantize", model, tmp_path / "q.onnx", *options, status=1)
    command("quantize", model, tmp_path / "q.onnx", *options, "--fill", "gain=2")
    assert type(expected).load(tmp_path / "q.quantization.json") == expected
    report = command("simulate", model, *options, "--fill", "gain=2", "--input", folder / "a.png", "--json")
    assert report["layers"][-1]["snr"] > 30
