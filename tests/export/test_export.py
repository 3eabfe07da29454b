import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.compiled import random_array, random_inputs, trace

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.machine import compile_module, host_target
from netkiln.backends.cpu.planning import plan
from netkiln.backends.cpu.runtime.interpreter import emit_interpreter
from netkiln.ops.activations import Gelu
from netkiln.ops.attention import Attention
from netkiln.ops.convolution import Conv
from netkiln.ops.normalization import LayerNorm
from netkiln.ops.pooling import MaxPool
from netkiln.ops.quantization import BlockMatMul, IntegerMatMul
from netkiln.reference import evaluate
from netkiln.runtime.compiler import kernels_for
from netkiln.runtime.export.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore:.*is left out")
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def network():
    """Every template, an index check and an output whose size depends on data."""
    rng = np.random.default_rng(0)
    first, second = random_array(rng, (16, 3, 3, 3)), random_array(rng, (16, 16, 3, 3)) / 12
    table, integers = random_array(rng, (5, 16)), random_array(rng, (3, 9), ir.I8)
    same = (1, 1), (1, 1), ((1, 1), (1, 1))
    codes = [random_array(rng, (10, 7), dtype) for dtype in (ir.dtypes.I4, ir.U8)]
    scales, palette = random_array(rng, (2, 7)) / 100, random_array(rng, 16) / 4

    def function(image, ids):
        x = MaxPool((3, 3), *same)(Conv(*same)(Gelu()(Conv(*same)(image, first)), second))
        x = LayerNorm((2,))(x.reshape(x.shape[0], 16, -1).swapaxes(1, 2) + ir.take(table, ids).sum(0))[:, None]
        products = IntegerMatMul()((ids * 50).astype(ir.U8)[None], integers)
        rounded = sum(BlockMatMul(8, rounds_input=True)(image, q, scales) for q in codes)
        palettised = x @ ir.take(ir.constant(palette), np.arange(16 * 7).reshape(16, 7) % 13)
        return Attention(0.25)(x, x, x), products, rounded, palettised, ir.iota(ir.size_of(ids.sum() * 3000))

    return trace(function, image=("n", 3, "h", 10), ids=(ir.I64, (3,)))


def inputs_for(graph, n=2, h=9):
    return random_inputs(graph, {"n": n, "h": h}) | {"ids": np.array([4, 0, 2])}


def assert_right(graph, inputs, contents):
    for content, want in zip(contents, evaluate(graph, inputs).values(), strict=True):
        np.testing.assert_allclose(np.frombuffer(content, want.dtype).reshape(want.shape), want, atol=1e-4)


def shell(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def run_example(folder, inputs, *runner):
    arguments = []
    for name, array in inputs.items():
        array.tofile(folder / name)
        arguments += [",".join(map(str, array.shape)), name]
    return shell(folder, *runner, "./example", "model.weights", "2", "2", *arguments)


def check_example(folder, graph, inputs, *runner):
    done = run_example(folder, inputs, *runner)
    assert done.returncode == 0, done.stderr
    assert_right(graph, inputs, [file.read_bytes() for file in sorted(folder.glob("output*.bin"))])


def gcc(folder, *arguments):
    done = shell(
        folder, "gcc", "-std=c11", "-Wall", "-Wextra", "-Werror", *arguments, "-lm", "-lpthread", "-o", "example"
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    netkiln.export(graph := network(), folder := tmp_path_factory.mktemp("export"))
    return graph, folder


@needs_gcc
def test_the_c_example_gives_answers_and_messages(exported):
    graph, folder = exported
    gcc(folder, "example.c", "libmodel.a")
    check_example(folder, graph, inputs_for(graph))
    check_example(folder, graph, inputs_for(graph, 1, 2))
    wrong = run_example(folder, inputs_for(graph) | {"ids": np.array([0, -17, 0])})
    assert "index -17 is out of range for an axis of size 5" in wrong.stderr
    assert "axis 0 has size 2" in run_example(folder, inputs_for(graph) | {"ids": np.array([0, 1])}).stderr


def test_python_opens_the_folder_without_compiling(exported):
    graph, folder = exported
    outputs = netkiln.open_export(folder).run(inputs := inputs_for(graph))
    for name, want in netkiln.compile(graph).run(inputs).items():
        np.testing.assert_array_equal(outputs[name], want)
    script = "import sys, netkiln; netkiln.open_export('.'); assert 'netkiln.plan.planner' not in sys.modules"
    assert shell(folder, sys.executable, "-c", script).returncode == 0


@needs_gcc
def test_two_models_with_hostile_names_link_into_one_program(tmp_path):
    hostile = '*/ "??/\n#error é'
    netkiln.export(trace(lambda x: x + 1, **{hostile: (2,)}), tmp_path / "a", name="a")
    netkiln.export(trace(lambda x: x * 3, x=(2,)), tmp_path / "b", name="b")
    gcc(tmp_path, "-I.", Path(__file__).with_name("two_models.c"), "a/liba.a", "b/libb.a")
    assert shell(tmp_path, "./example").stdout == f"6 9 {hostile}"


def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(tmp_path):
    class Halve(ir.Call, abstract=True):
        infer, evaluate = staticmethod(lambda x: x.type), staticmethod(lambda x: x / 2)

    def function(x):
        with ir.current_builder().at(ir.Origin("mine", "Halve")):
            return Halve()(x)

    with pytest.raises(netkiln.Error, match=r'need Python.*"mine"'):
        netkiln.export(trace(function, x=(2,)), tmp_path / "out")
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("keep")
    with pytest.raises(netkiln.Error, match="would be lost"):
        netkiln.export(network(), tmp_path)


def test_an_export_replaces_an_earlier_one_but_no_file_that_was_added(tmp_path):
    for name in ("first", "second"):
        netkiln.export(graph := trace(lambda x: -x, x=(2,)), tmp_path, name=name)
    assert [file.name for file in tmp_path.glob("*.h")] == ["second.h"]
    (tmp_path / "main.c").write_text("keep")
    with pytest.raises(netkiln.Error, match=r'"main\.c".*would be lost'):
        netkiln.export(graph, tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive  # Zig first builds Windows' C library, which takes two minutes
def test_the_libraries_and_the_example_link_for_windows(tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "windows", replace(TARGETS["x86-64-avx2"], triple="x86_64-pc-windows-msvc"))
    netkiln.export(trace(lambda x: x + 1, x=(2,)), tmp_path, target="windows", program=True)
    assert {"example.exe", "model.dll", "model.lib"} <= {file.name for file in tmp_path.iterdir()}
    zig = sys.executable, "-m", "ziglang"
    linked = shell(tmp_path, *zig, "cc", "-target", "x86_64-windows-gnu", "-O2", "-s", "example.c", "model.lib")
    assert linked.returncode == 0, linked.stderr


@pytest.mark.slow
def test_the_library_for_macos_is_an_archive_of_apples_kind(tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "mac", replace(TARGETS["aarch64"], triple="arm64-apple-darwin23"))
    netkiln.export(trace(lambda x: x + 1, x=(2,)), tmp_path, target="mac")
    zig = sys.executable, "-m", "ziglang"
    assert shell(tmp_path, *zig, "ar", "rcs", "--format=darwin", "llvm.a", "model.o").returncode == 0
    ours, llvms = ((tmp_path / name).read_bytes() for name in ("libmodel.a", "llvm.a"))
    assert ours[:13] == llvms[:13] and ours[68:80] == llvms[68:80]  # the index's name, in the header and after it
    assert ours.index((tmp_path / "model.o").read_bytes()) % 8 == 0
    linked = shell(tmp_path, *zig, "cc", "-target", "aarch64-macos", "example.c", "libmodel.a", "-o", "example")
    assert linked.returncode == 0, linked.stderr
    assert (tmp_path / "libmodel.dylib").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "triple", "magic"),
    [("aarch64", "arm64-apple-darwin", b"\xcf\xfa\xed\xfe"), ("x86-64-avx2", "x86_64-pc-windows-msvc", b"\x64\x86")],
)
def test_the_runtime_cross_compiles(family, triple, magic):
    target = replace(TARGETS[family], triple=triple)
    module = kernels_for(plan(network(), target), target).finish()
    emit_interpreter(module)
    assert compile_module(module).startswith(magic)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_the_avx2_shared_library_is_clean_under_valgrind(tmp_path):
    netkiln.export(graph := network(), tmp_path, target="x86-64-avx2")
    gcc(tmp_path, "example.c", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN")
    for sizes in ((1, 3), (2, 9)):
        check_example(tmp_path, graph, inputs_for(graph, *sizes), "valgrind", "-q", "--error-exitcode=9")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64", "aarch64-dotprod", "aarch64-i8mm"])
def test_aarch64_under_qemu(tmp_path, target):
    netkiln.export(graph := network(), tmp_path, target=target, program=True)
    check_example(tmp_path, graph, inputs_for(graph), "qemu-aarch64", "-cpu", "max")


@pytest.mark.slow
def test_webassembly_under_node(tmp_path):
    netkiln.export(graph := network(), tmp_path, target="wasm")
    inputs = inputs_for(graph)
    (tmp_path / "main.mjs").write_text(f"""
        import {{ readFileSync, writeFileSync }} from "fs";
        import {{ load }} from "./model.mjs";
        const model = await load(readFileSync("model.wasm"), readFileSync("model.weights"));
        const image = {{ data: new Float32Array({inputs["image"].ravel().tolist()}), shape: [2, 3, 9, 10] }};
        const run = (...ids) => model.run({{ image, ids: {{ data: new BigInt64Array(ids), shape: [3] }} }});
        try {{ run(0n, 5n, 0n) }} catch (error) {{ console.log(error.message) }}
        for (const [name, output] of Object.entries(run(4n, 0n, 2n))) writeFileSync(name, output.data);
    """)
    done = shell(tmp_path, "node", "main.mjs")
    assert "index 5 is out of range" in done.stdout, done.stderr
    assert_right(graph, inputs, [(tmp_path / name).read_bytes() for name in graph.outputs])


@pytest.mark.slow
def test_cortex_m_under_qemu(tmp_path):
    graph = network()
    graph = ir.rebuild(replace(graph, outputs={"y0": graph.outputs["y0"]}))
    netkiln.export(graph, tmp_path, target="cortex-m", dims={"n": 1, "h": 4})
    inputs = inputs_for(graph, 1, 4)
    for name, array in inputs.items():
        array.tofile(tmp_path / name)
    for name in ("bare_metal.c", "bare_metal.ld"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    machine = ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp", "-O2", "-T", "bare_metal.ld"]
    built = shell(
        tmp_path, sys.executable, "-m", "ziglang", "cc", *machine, "bare_metal.c", "libmodel.a", "-o", "firmware"
    )
    assert built.returncode == 0, built.stderr
    done = shell(
        tmp_path, "qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting", "-kernel", "firmware"
    )
    assert done.returncode == 0, done.stderr
    assert_right(graph, inputs, [(tmp_path / "y0").read_bytes()])


@pytest.mark.slow
@pytest.mark.skipif("avx512dq" not in host_target().features, reason="needs AVX-512")
def test_the_avx512_library(tmp_path):
    netkiln.export(graph := network(), tmp_path, target="x86-64-avx512")
    gcc(tmp_path, "example.c", "libmodel.a")
    check_example(tmp_path, graph, inputs_for(graph))
