"""Holds compiled code against the reference evaluator, which shares no kernel with it."""

import numpy as np

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.planning import plan
from netkiln.plan.launch import single_launches
from netkiln.reference import evaluate
from netkiln.rewrite import rewrite


def trace(function, **types):
    """The graph of a function. An input is given by its shape, for float32, or as (dtype, shape)."""
    with ir.Builder() as builder:
        inputs = []
        for name, given in types.items():
            dtype, shape = given if given and isinstance(given[0], np.dtype) else (ir.F32, given)
            sizes = tuple(ir.symbol(size) if isinstance(size, str) else size for size in shape)
            inputs.append(builder.input(name, ir.TensorType(dtype, sizes)))
        results = function(*inputs)
        results = results if isinstance(results, list | tuple) else [results]
        return builder.finish({f"y{at}": y for at, y in enumerate(results)})


def random_array(rng, shape, dtype=ir.F32):
    if dtype in ir.INTEGERS:
        least, most = ir.dtypes.limits(dtype)
        return rng.integers(max(least, -1000), min(most, 1000) + 1, shape).astype(dtype)
    return rng.random(shape) < 0.7 if dtype == ir.BOOL else rng.standard_normal(shape).astype(dtype)


def random_inputs(graph, sizes, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: random_array(
            rng, [size if isinstance(size, int) else sizes[size.name] for size in type.shape], type.dtype
        )
        for name, type in graph.declared.items()
    }


def assert_agrees(graph, *sizes, tolerance=1e-5, **options):
    """At each of the sizes, floats are within `tolerance` of the largest, and threads change nothing."""
    with netkiln.compile(graph, threads=1, **options) as alone, netkiln.compile(graph, threads=3, **options) as shared:
        for own in sizes or [{}]:
            inputs = random_inputs(graph, own)
            got, again = alone.run(inputs), shared.run(inputs)
            for name, want in evaluate(graph, inputs).items():
                np.testing.assert_array_equal(got[name], again[name], strict=True)
                assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
                scale = np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype in ir.FLOATS else 0
                np.testing.assert_allclose(got[name].astype(float), want.astype(float), 0, tolerance * float(scale))


def planned(graph):
    return plan(ir.rebuild(graph, optimistic=True), host_target())


def launches(graph):
    return single_launches(planned(graph))


def kernel_kinds(graph):
    return [node.op.kernel.kind for node in launches(graph)]


def stored_bits(graph, count):
    """How many bits the kernels read from constants for each of so many weights."""
    constants = {x for node in launches(rewrite(graph, compiling=True)) for x in node.operands if x.is_constant}
    return 8 * sum(x.constant().nbytes for x in constants) / count
