import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.commands import command
from support.onnx_text import expected, model_bytes

import netkiln

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = EXAMPLES / "digits.onnx"
IMAGES = np.load(EXAMPLES / "digits.npz")["image"][:3]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text):
    Path("m.onnx").write_bytes(model_bytes(text))
    return "m.onnx"


@pytest.mark.parametrize("argument", ["in.npy", "image=in.npy", "in.npz"])
def test_run_reads_and_writes_arrays(argument):
    np.save("in.npy", IMAGES)
    np.savez("in.npz", image=IMAGES)
    assert "float32[3, 10]" in command("run", DIGITS, argument, "-o", "out.npz")
    (wanted,) = expected(DIGITS.read_bytes(), {"image": IMAGES})
    np.testing.assert_allclose(np.load("out.npz")["probabilities"], wanted, atol=1e-5)


def test_run_makes_up_inputs_whose_sizes_fit_together():
    model = saved("""g (float[b,p] past, float[b,n] new, float[b,t] mask) => (float[b,t] file) {
        all = Concat <axis = 1> (past, new)
        file = Mul(all, mask) }""")
    first, again, other = (
        command("run", model, "--dim", "b=4", "--dim", "p=5", "--seed", seed, "--json") for seed in "001"
    )
    assert first["outputs"]["file"]["shape"] == [4, 21]
    assert first == again != other
    command("run", model, "-o", "out.npz")
    assert np.load("out.npz").files == ["file"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "none.onnx"], "error: none.onnx: cannot be read"),
        (["run", DIGITS, "none.npy"], "error: none.npy: cannot be read"),
        (["run", DIGITS, DIGITS], "not a .npy or .npz file"),
        (["run", DIGITS, EXAMPLES / "digits.npz"], 'there is no input "label"'),
        (["run", DIGITS, "--dim", "size=2"], "the named dims are: batch"),
        (["run", DIGITS, "--dim", f"batch={10**14}"], "too large for this machine"),
        (["run", DIGITS, "-o", "no/out.npz"], "cannot be written"),
        (["convert", DIGITS, "m.txt"], "must end in one of .onnx"),
        (["convert", DIGITS, "m.json", "--opset", "18"], 'error: m.json: netkiln has no option "opset"'),
        (["bench", DIGITS, "--against", "abacus"], "not one of the engines"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(arguments, message):
    assert message in command(*arguments, status=1)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", DIGITS, "--dim", "batch"], "batch=4"),
        (["compare", DIGITS, "--layer", "relu"], "--cut, which is missing"),
        (["quantize", DIGITS, "m.onnx", "--mode", "fast"], "'static', 'dynamic', 'weights'"),
    ],
)
def test_a_misused_option_is_explained(arguments, message):
    assert message in command(*arguments, status=2)


def test_a_damaged_file_of_arrays_is_named():
    np.save("in.npy", IMAGES)
    Path("in.npy").write_bytes(Path("in.npy").read_bytes().replace(b"}", b"(", 1))
    assert "in.npy: this is not a .npy" in command("run", DIGITS, "in.npy", status=1)
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("image", "text")
    assert 'in.npz: its member "image" is not an array' in command("run", DIGITS, "in.npz", status=1)


def test_inspect_counts_parameters_and_flops():
    model = saved("g (float[n,2] x) => (float[n,3] y) <float[2,3] w = {1,2,3,4,5,6}> { [project] y = MatMul(x, w) }")
    report = command("inspect", model, "--dim", "n=5", "--json")
    assert (report["outputs"], report["parameters"], report["work"]["flops"]) == ({"y": "f32[5, 3]"}, 6, 60)
    assert "f32[n, 3]" in command("inspect", model)
    for stage, text in {
        "graph": "mat_mul",
        "primitives": "contract",
        "kernels": "project",
        "assembly": "netkiln_kernel",
    }.items():
        assert text in command("inspect", model, "--show", stage).replace(" @ ", "mat_mul")


def test_inspect_shows_what_cannot_be_compiled_and_disarms_names():
    printed = command("inspect", saved('g (float[2] "[red]\x1bx") => (float[2] y) { y = local.Odd("[red]\x1bx") }'))
    assert "[red]\\x1bx" in printed
    assert "not supported: local.Odd" in printed


def test_bench_profiles_kernels_under_their_nodes_names():
    kernels = command("bench", DIGITS, "--profile", "--seconds", "0.01", "--json")["kernels"]
    names = {node.origin.name for node in netkiln.load(DIGITS).nodes if node.op.name == "conv"}
    assert names <= {name for kernel in kernels for name in kernel["nodes"]}
    assert all(kernel["calls"] == 1 and kernel["bytes"] for kernel in kernels)
    assert "GFLOP/s" in command("bench", DIGITS, "--profile", "--seconds", "0.01")


def test_a_model_without_kernels_has_an_empty_profile():
    model = saved("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    assert command("bench", model, "--profile", "--html", "page.html", "--json") == {"kernels": []}


def test_bench_races_a_peer():
    engines = command("bench", DIGITS, "--against", "onnxruntime", "--seconds", "0.01", "--json")["engines"]
    assert list(engines) == ["netkiln", "onnxruntime"]
    assert engines["onnxruntime"]["distance"] < 1e-5


@pytest.mark.parametrize("name", ["m.json", "m.nnef", "m.onnx"])
def test_convert_checks_its_work(name):
    assert command("convert", DIGITS, name, "--json")["distances"]["probabilities"] < 1e-5
    assert list(netkiln.load(name).inputs) == ["image"]


def test_a_conversion_that_changes_the_answer_is_not_kept(monkeypatch):
    wrong = netkiln.load(saved("g (float[9] x) => (float[9] y) { y = Abs(x) }"))
    monkeypatch.setattr(netkiln, "save", lambda graph, path, save=netkiln.save: save(wrong, path))
    Path("m.onnx").unlink()
    model = saved("g (float[9] x) => (float[9] y) { y = Relu(x) }")
    assert 'out.json: not written, since the output "y"' in command("convert", model, "out.json", status=1)
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_simplify_shows_before_and_after():
    model = saved("""g (float[n,2] x) => (float[n,2] y) {
        a = Transpose(x)
        b = Transpose(a)
        shape = Shape(b)
        c = Reshape(b, shape)
        y = Relu(c) }""")
    report = command("simplify", model, "out.onnx", "--dim", "n=1", "--json")
    assert (sum(report["before"].values()), report["after"]) == (5, {"Relu": 1})
    assert expected(Path("out.onnx").read_bytes(), {"x": np.float32([[-1, 2]])})[0].tolist() == [[0, 2]]


def test_ops_lists_a_format():
    onnx = command("ops", "onnx", "--json")["onnx"]
    assert {"Conv", "Mish", "com.microsoft.MatMulNBits"} <= set(onnx["reads"])
    assert {"conv", "add"} <= set(onnx["writes"])
    assert "reads" in command("ops", "nnef")


def test_the_demo_reads_digits(capsys):
    runpy.run_path(str(EXAMPLES / "read_digits.py"))
    assert "284 of 297" in capsys.readouterr().out
