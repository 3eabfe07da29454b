"""Compiles a source with Triton, which needs no device and keeps the result in its own cache."""

from __future__ import annotations

import hashlib
import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.language.extra.cuda import libdevice

from netkiln.backends.cuda.source import ALIGNMENT, Source
from netkiln.errors import Error, UnsupportedError

WARP = 32


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    name: str
    shared_bytes: int


def cuda_needed(capability: int) -> int:
    """The major version of the CUDA tools that assemble for such a GPU. An older driver cannot load what they make."""
    return int(get_ptxas(capability).version.split(".")[0])


def compile_source(source: Source, capability: int) -> Binary:
    """`capability` is 90 for sm_90."""
    # Triton asks `inspect` for a function's text, and `inspect` looks in the line cache.
    file = f"netkiln_{hashlib.sha256(source.text.encode()).hexdigest()[:16]}.py"
    linecache.cache[file] = (len(source.text), None, source.text.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source.text, file, "exec"), names)
    hints = {(at,): [["tt.divisibility", ALIGNMENT]] for at in source.aligned}
    options = {"num_warps": source.warps, "num_stages": source.stages}
    exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    try:
        tree = triton.compiler.ASTSource(triton.JITFunction(names["kernel"]), dict(source.signature), {}, hints)
        built = triton.compile(tree, target=GPUTarget("cuda", capability, WARP), options=options | exact)
    except OSError as error:
        raise Error(f"Triton cannot use its cache, which TRITON_CACHE_DIR moves: {error}") from None
    except (triton.TritonError, RuntimeError) as error:
        raise UnsupportedError(f"Triton {triton.__version__} cannot compile a kernel: {error}") from error
    return Binary(built.asm["cubin"], built.asm["ptx"], built.metadata.name, built.metadata.shared)
