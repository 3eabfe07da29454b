import os
import sys

import pytest

# The peers report usage over the network unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_gpu():
    from netkiln import Error
    from netkiln.runtime.cuda import open_device

    try:
        open_device(0, 1)
    except Error as error:
        pytest.skip(str(error))


@pytest.fixture
def interpreted(monkeypatch, tmp_path_factory):
    pytest.importorskip("triton")
    from support.interpreted_gpu import install

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    return install(monkeypatch)


@pytest.fixture
def private_ray(monkeypatch, tmp_path_factory):
    """Keeps a new cluster on the loopback address. Without this file, it would ask the cloud metadata addresses."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
