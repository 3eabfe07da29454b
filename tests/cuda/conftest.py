import pytest


@pytest.fixture(
    params=[pytest.param("interpreted", marks=pytest.mark.slow), pytest.param("real_gpu", marks=pytest.mark.gpu)]
)
def device(request):
    """Runs a test in the interpreter, and on a GPU. The former's kernels must also compile."""
    device = request.getfixturevalue(request.param)
    yield device
    if device is not None:
        from netkiln.backends.cuda.compiler import compile_source

        for source in set(device.sources):
            for capability in (80, 90) if "tl.dot" in source.text else (90,):
                assert compile_source(source, capability).shared_bytes <= 99 << 10
