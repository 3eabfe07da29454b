"""`netkiln compile` and `netkiln cache`."""

import os
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.commands import command
from support.onnx_text import model_bytes
from support.processes import linux_only, output_of, start_python

import netkiln
from netkiln import onnxruntime
from netkiln.cli import app
from netkiln.runtime import compiler, families, fingerprint
from netkiln.runtime.builds import Options, Variant
from netkiln.runtime.export.targets import TARGETS
from netkiln.runtime.sources import FileSource

SUM = "g (float[n] x, float[n] z) => (float[?] y) { y = Add(x, z) }"
X, ONE = np.arange(5, dtype=np.float32), np.ones(1, np.float32)
HASWELL = "sse2 pni ssse3 sse4_1 sse4_2 popcnt cx16 lahf_lm avx avx2 fma f16c bmi1 bmi2 abm movbe xsave"
SKYLAKE = f"{HASWELL} avx512f avx512dq avx512cd avx512bw avx512vl"
PROBED = ("AVX2", "FMA3", "F16C", "AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ", "ASIMD", "ASIMDDP")
FAMILY = {"x86_64": "x86-64-avx2", "aarch64": "aarch64"}.get(platform.machine())
in_a_family = pytest.mark.skipif(FAMILY not in families.runnable_targets(), reason="this CPU is in no family")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, unextended):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def forbid_compiling(monkeypatch):
    return lambda: monkeypatch.setattr(compiler, "Compiler", lambda *_: pytest.fail("it had to be compiled"))


def saved(text=SUM, name="m.onnx"):
    Path(name).write_bytes(model_bytes(text))
    return name


def with_external_weights(folder):
    model = onnx.load_from_string(model_bytes("g (float[n] x) => (float[?] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(1000, 2, np.float32), "w"))
    folder.mkdir(parents=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx"


def builds(*arguments):
    return [(x["target"], x["build"], x["is_new"]) for x in command("compile", *arguments, "--json")["entries"]]


@pytest.mark.parametrize("target", ["host", pytest.param(FAMILY, marks=in_a_family)])
def test_both_builds_are_found_by_compile_and_by_sessions(target, forbid_compiling):
    assert builds(saved(), "--target", target) == [(target, "1", True), (target, "2", True)]
    forbid_compiling()
    assert builds("m.onnx", "--target", target) == [(target, "1", False), (target, "2", False)]
    sessions = [onnxruntime.InferenceSession(source) for source in ("m.onnx", model_bytes(SUM))]
    for z in (X, ONE):  # the second breaks the assumption that both sizes are n
        np.testing.assert_array_equal(netkiln.compile("m.onnx").run({"x": X, "z": z})["y"], X + z)
        for session in sessions:
            np.testing.assert_array_equal(session.run(None, {"x": X, "z": z})[0], X + z)


def test_a_general_build_is_made_only_if_it_can_be_needed_and_is_wanted():
    assert builds(saved("g (float[n] x) => (float[n] y) { y = Neg(x) }")) == [("host", "1", True)]
    assert builds(saved(), "--no-general") == [("host", "1", True)]


def test_options_mean_what_they_do_to_compile(forbid_compiling):
    command("compile", saved(), saved(SUM.replace("Add", "Mul"), "other.onnx"), "--dim", "n=5", "--no-templates")
    command("compile", "m.onnx", "--state", "z=y", "--shape", "x=5", "--shape", "z=5", "--precision", "bf16")
    forbid_compiling()
    model = netkiln.compile("other.onnx", dims={"n": 5}, templates=False)
    np.testing.assert_array_equal(model.run({"x": X, "z": X})["y"], X * X)
    model = netkiln.compile("m.onnx", state={"z": "y"}, shapes={"z": [5], "x": [5]}, precision="bf16")
    model.run({"x": X})
    np.testing.assert_array_equal(model.state["z"], X)


@pytest.mark.parametrize("target", ["host", pytest.param(FAMILY, marks=in_a_family)])
def test_samples_build_a_model_whose_ranks_depend_on_its_inputs(target, forbid_compiling, recwarn):
    app(["compile", saved("g (float[] x) => (float[] y) { y = Neg(x) }"), "--target", target], standalone_mode=False)
    assert "needs --inputs" in str(recwarn.pop().message)
    np.savez("vector.npz", x=X)
    np.savez("matrix.npz", x=X[None])
    made = builds("m.onnx", "--target", target, "--inputs", "vector.npz", "--inputs", "matrix.npz")
    assert made == [(target, "1", False), (target, "2", True), (target, "3", True)]
    assert len(command("cache", "--json")["entries"]) == 3
    forbid_compiling()
    for x in (X[None, :3], X[:2]):
        np.testing.assert_array_equal(netkiln.compile("m.onnx").run({"x": x})["y"], -x)


def test_samples_build_for_an_overridden_initializer(forbid_compiling):
    np.savez("in.npz", x=X, w=ONE)
    path = saved("g (float[n] x, float[1] w = {3}) => (float[n] y) { y = Mul(x, w) }")
    assert builds(path, "--inputs", "in.npz") == [("host", "1", True), ("host", "2 +w", True)]
    forbid_compiling()
    np.testing.assert_array_equal(netkiln.compile(path).run({"x": X, "w": ONE * 7})["y"], X * 7)


@pytest.mark.parametrize(
    ("cpu", "best"),
    [
        (("x86_64", (f"flags : {SKYLAKE}",), PROBED), "x86-64-avx512"),
        (("x86_64", (f"flags : {HASWELL} avx512f avx512cd",), PROBED), "x86-64-avx2"),  # Xeon Phi
        (("x86_64", (f"flags : {SKYLAKE}",), PROBED[:3]), "x86-64-avx2"),  # under an emulator
        (("x86_64", (f"flags : {HASWELL.replace('bmi2', '')}",), PROBED), None),
        (("x86_64", ("flags : sse2 pni ssse3 sse4_1 sse4_2 avx",), ()), None),
        (("aarch64", ("Features : fp asimd asimddp i8mm bf16",), PROBED), "aarch64-i8mm"),
        (("aarch64", ("Features : fp asimd asimddp i8mm",), PROBED), "aarch64-dotprod"),
        (("aarch64", ("Features : fp asimd asimddp",), PROBED), "aarch64-dotprod"),
        (("aarch64", ("Features : fp asimd",), PROBED), "aarch64"),
        (("arm64-apple-darwin", ("apple-m1",), PROBED), None),
    ],
)
def test_a_cpu_takes_the_best_entry_that_it_can_run(cpu, best, monkeypatch):
    command("compile", saved(), "--no-general", *(f"--target={name}" for name in ["host", *families.FAMILIES]))
    targets = {entry["file"]: entry["target"] for entry in command("cache", "--json")["entries"]}
    monkeypatch.setattr("netkiln.runtime.cache._read", lambda file, path: targets[path.name])
    assert FileSource(Path("m.onnx"), Options()).cached(Variant()).startswith("host")
    monkeypatch.setattr(families, "this_cpu", lambda: families.Cpu(*cpu))
    assert FileSource(Path("m.onnx"), Options()).cached(Variant()) == best
    monkeypatch.setenv("NETKILN_TARGET", "portable")
    assert FileSource(Path("m.onnx"), Options()).cached(Variant()) is None


def test_every_linux_target_is_a_family_that_asks_for_all_its_extensions():
    assert {name for name, target in TARGETS.items() if "linux" in target.triple} == set(families.FAMILIES)
    spelled = {"sse4.1": "sse4_1", "neon": "asimd", "dotprod": "asimddp"}
    for name, (_, flags, _) in families.FAMILIES.items():
        assert {spelled.get(x, x) for x in TARGETS[name].features} <= set(flags.split())


@linux_only
@in_a_family
def test_an_image_starts_without_the_compiler_and_never_from_a_stale_entry(tmp_path):
    """The image is a copy at another path, read-only, in which every file has a new inode and new times."""
    built, image = tmp_path / "built", tmp_path / "image"
    shutil.copytree(Path(netkiln.__file__).parent, built / "netkiln", ignore=shutil.ignore_patterns("__pycache__"))
    with_external_weights(built / "model")

    def run(root, code):
        return output_of(start_python(code, root / "model/m.onnx", PYTHONPATH=root, NETKILN_CACHE_DIR=root / "cache"))

    run(built, f"import netkiln.cli; netkiln.cli.main(['compile', sys.argv[1], '--target', '{FAMILY}'])")
    shutil.copytree(built, image, copy_function=shutil.copyfile)
    shutil.rmtree(built)
    for path in [*image.rglob("*"), image]:
        os.utime(path, (0, 0))
        if path.is_relative_to(image / "cache"):
            path.chmod(0o555)
    start = """
        from netkiln.onnxruntime import InferenceSession
        from netkiln.runtime import cache
        def refuse(*_): raise PermissionError
        cache._publishing = refuse  # root could write there all the same
        x = {"x": np.ones(1000, "f")}
        answers = netkiln.compile(sys.argv[1]).run(x)["y"], InferenceSession(sys.argv[1]).run(None, x)[0]
        print(*(y[0] for y in answers), bool({"netkiln.ir", "netkiln.formats.onnx.parsing"} & set(sys.modules)))
    """
    assert run(image, start) == "3.0 3.0 False"

    def edit(path, old, new):  # which keeps its size and its time
        path.write_bytes((content := path.read_bytes()).replace(old, new))
        os.utime(path, (0, 0))
        return content

    content = edit(image / "model/w.bin", np.float32(2).tobytes(), np.float32(5).tobytes())
    assert run(image, start) == "6.0 6.0 True"
    (image / "model/w.bin").write_bytes(content)
    edit(image / "netkiln/runtime/weights.py", b"Streams", b"STREAMS")
    assert run(image, start) == "3.0 3.0 True"
    for path in [image / "cache", *(image / "cache").rglob("*")]:
        path.chmod(0o755)


def test_bytes_without_their_external_weights_do_not_get_the_files_entry(tmp_path):
    command("compile", path := with_external_weights(tmp_path / "model"))
    with pytest.raises(netkiln.Error):
        onnxruntime.InferenceSession(path.read_bytes())


def test_nothing_is_stored_once_the_code_has_changed_under_a_process(cache, monkeypatch):
    fingerprint.compiler_digest()
    monkeypatch.setattr(fingerprint, "_code_stamps", dict)
    np.testing.assert_array_equal(netkiln.compile(saved()).run({"x": X, "z": X})["y"], X + X)
    assert not list(cache.glob("*.model"))


def test_failures_are_errors(cache, monkeypatch):
    assert "not one of host, x86-64" in command("compile", saved(), "--target", "wasm", status=1)
    assert "absent.onnx" in command("compile", "absent.onnx", status=1)
    assert "past=present" in command("compile", "m.onnx", "--state", "z", status=2)
    assert "absent.npz" in command("compile", "m.onnx", "--inputs", "absent.npz", status=1)
    monkeypatch.setenv("NETKILN_CACHE_MB", "0")
    if sys.platform != "win32":  # where the new entry is still mapped, and so goes only at the next compile
        assert "did not keep it" in command("compile", "m.onnx", "--no-rewrites", status=1)
    monkeypatch.delenv("NETKILN_CACHE_MB")
    shutil.rmtree(cache)
    cache.write_text("in the way")
    assert "must be writable" in command("compile", "m.onnx", status=1)


def test_the_listing_names_each_entry_and_uses_none(cache, tmp_path):
    assert command("cache", "--json")["entries"] == []
    command("compile", saved(), "--target", "aarch64", "--precision", "bf16", "--no-general")
    (file,) = cache.glob("*.model")
    os.utime(file, (86400, file.stat().st_mtime))
    (cache / f"{'0' * 32}.model").write_bytes(b"damaged")
    for _ in range(2):
        damaged, entry = command("cache", "--json")["entries"]
        assert (damaged["model"], damaged["is_current"]) == (None, False)
        assert entry == {
            **{"file": file.name, "bytes": file.stat().st_size, "last_used": 86400, "is_current": True},
            **{"model": str(tmp_path / "m.onnx"), "target": "aarch64", "build": "1", "options": {"precision": "bf16"}},
        }
    assert all(word in command("cache") for word in (str(cache), "m.onnx", "aarch64", 'precision="bf16"', "damaged"))


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be removed")
def test_clearing_spares_running_models_and_foreign_files(cache):
    model = netkiln.compile(saved())
    (cache / "notes.model").write_text("mine")
    assert command("cache", "--clear", "--json")["removed_files"] > 1
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["notes.model"]
    np.testing.assert_array_equal(model.run({"x": X, "z": X})["y"], X + X)
