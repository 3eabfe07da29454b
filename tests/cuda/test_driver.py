"""The calls that reach the CUDA driver, with real cubins and a driver that interprets their kernels."""

import ctypes
import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from support.compiled import trace

import netkiln
from netkiln import ir
from netkiln.backends.cuda.arena import Memory
from netkiln.backends.cuda.dlpack import DeviceArray
from netkiln.backends.cuda.walk import Tensor
from netkiln.errors import InputError, UnsupportedError

pytestmark = pytest.mark.slow

W = np.arange(40 * 24, dtype=np.float32).reshape(40, 24) % 7


@pytest.fixture
def driver(monkeypatch, tmp_path_factory):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from support.fake_driver import FakeDriver

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    yield FakeDriver(monkeypatch)
    gc.collect()  # models must give their handles back to this driver


def compile_layer(**options):
    graph = trace(lambda x: ((x * 2) @ ir.constant(W) + 1, x), x=("n", 40))
    return netkiln.compile(graph, **{"device": "cuda", "precision": "fp16"} | options)


def rows(count, start=0):
    return (np.arange(count * 40, dtype=np.float32).reshape(count, 40) + start) % 5


def on_gpu(driver, array, shift=0):
    address = driver.host.allocate(array.nbytes + shift) + shift
    driver.host.upload(address, array)
    return DeviceArray(Tensor(Memory(address), array.shape, array.dtype), driver.host)


def test_a_run_replays_the_graph_kept_for_its_sizes(driver):
    model = compile_layer()
    for count, start, captures in [(3, 0, 1), (3, 1, 0), (70, 2, 1), (3, 3, 0), (0, 0, 1)]:
        driver.calls.clear()
        outputs = model.run({"x": (x := rows(count, start))})
        np.testing.assert_array_equal(outputs["y0"], 2 * x @ W + 1)
        np.testing.assert_array_equal(outputs["y1"], x)
        assert (driver.calls.count("cuStreamBeginCapture"), driver.calls.count("cuGraphLaunch")) == (captures, 1)
        assert "cuModuleLoadData" not in driver.calls and (captures or "cuLaunchKernel" not in driver.calls)


def test_arrays_larger_than_the_pinned_memory_go_in_pieces(driver, monkeypatch):
    monkeypatch.setattr("netkiln.backends.cuda.driver._STAGING_BYTES", 1000)
    x = np.asfortranarray(rows(33))
    np.testing.assert_array_equal(compile_layer().run({"x": x})["y0"], 2 * x @ W + 1)


@pytest.mark.parametrize("shift", [0, 4])
def test_device_arrays_go_in_and_out_without_the_host(driver, shift):
    model, x = compile_layer(), rows(3)
    inputs = [{"x": on_gpu(driver, x + at, shift)} for at in range(2)]
    driver.calls.clear()
    first, second = (model.run(given)["y0"] for given in inputs)
    assert not {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"} & set(driver.calls)
    model.close()
    np.testing.assert_array_equal(np.asarray(first), 2 * x @ W + 1)
    np.testing.assert_array_equal(np.asarray(second), 2 * (x + 1) @ W + 1)


def test_numpy_reads_the_capsule_and_its_array_keeps_the_memory(driver):
    class AsHost:
        def __dlpack__(self, **options):
            capsule = model.run({"x": on_gpu(driver, rows(3))})["y0"].__dlpack__(**options)
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            device_type = ctypes.c_int32.from_address(
                pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor") + 8
            )
            assert device_type.value == 2
            device_type.value = 1
            return capsule

    model = compile_layer()
    shared = np.from_dlpack(AsHost())
    model.run({"x": rows(3, 1)})
    np.testing.assert_array_equal(shared, 2 * rows(3) @ W + 1, strict=True)


def test_unsuitable_inputs(driver):
    model = compile_layer()
    with pytest.raises(InputError, match=r"must be f32\[n, 40\], not bfloat16\[3, 40\]"):
        model.run({"x": on_gpu(driver, rows(3).astype(ir.BF16))})
    with pytest.raises(InputError, match="its axis 1 has size 39"):
        model.run({"x": rows(3)[:, 1:]})
    driver.host.ordinal = 1
    with pytest.raises(InputError, match="is on GPU 1, but the model is on GPU 0"):
        model.run({"x": on_gpu(driver, rows(3))})


def test_closing_gives_everything_back(driver):
    with pickle.loads(pickle.dumps(compile_layer())) as model:
        model.run({"x": rows(3)})
    gc.collect()
    assert not driver.held and not driver.host.memory
    with pytest.raises(netkiln.Error, match="closed"):
        model.run({"x": rows(3)})


def test_a_run_without_enough_memory_says_so_and_leaves_the_model_usable(driver):
    model = compile_layer()
    driver.failures["cuMemAlloc"] = "CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(netkiln.Error, match="the GPU has too little free memory for another 15 MB"):
        model.run({"x": rows(100_000)})
    driver.failures.clear()
    np.testing.assert_array_equal(model.run({"x": rows(3)})["y0"], 2 * rows(3) @ W + 1)


def test_missing_and_old_devices(driver):
    with pytest.raises(UnsupportedError, match="there is no GPU 1; the NVIDIA driver finds 1"):
        compile_layer(device="cuda:1")
    driver.capability = (7, 5)
    with pytest.raises(UnsupportedError, match=r"compute capability 7\.5"):
        compile_layer()
    driver.failures["cuInit"] = "CUDA_ERROR_NO_DEVICE"
    with pytest.raises(UnsupportedError, match="finds no GPU"):
        compile_layer()


@pytest.mark.parametrize(
    ("tools", "version", "message"),
    [("13.4", 12080, r"12\.8.*CUDA 13 \(release 580"), ("12.9", 11040, r"11\.4.*CUDA 12 \(release 525")],
)
def test_an_old_driver_is_told_which_is_needed(tools, version, message, driver, monkeypatch):
    monkeypatch.setattr("netkiln.backends.cuda.compiler.get_ptxas", lambda capability: SimpleNamespace(version=tools))
    driver.version = version
    with pytest.raises(UnsupportedError, match=message):
        compile_layer()
    driver.version = 1000 * int(float(tools))  # an older minor version will do
    compile_layer()


def test_no_driver(driver, monkeypatch):
    from support.fake_driver import has_real_driver

    if has_real_driver():
        pytest.skip("this machine has the NVIDIA driver")
    monkeypatch.undo()
    with pytest.raises(UnsupportedError, match="needs the NVIDIA driver"):
        compile_layer()
