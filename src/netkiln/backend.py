"""netkiln as an ONNX backend: the module itself can be given to `onnx.backend.test.BackendTest`."""

from netkiln.interop.onnx_backend import (
    Backend,
    BackendRep,
    is_compatible,
    prepare,
    run_model,
    run_node,
    supports_device,
)

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]
