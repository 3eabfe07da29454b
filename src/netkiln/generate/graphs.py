"""What generation does to a graph before it is compiled."""

from __future__ import annotations

from typing import Any

from netkiln import ir
from netkiln.ops.quantization import BlockMatMul, Dequantize
from netkiln.runtime.auto_state import find_pairing


def for_generation(graph: ir.Graph, weight_bits: int | None) -> ir.Graph:
    """The graph with only its last token's logits, and with quantised weights if `weight_bits` are given."""
    result = _with_last_logits(graph)
    if weight_bits is not None:
        from netkiln.quantize import quantize

        result = quantize(result, mode="weights", weight_bits=weight_bits).graph
    if (reread := graph.reread) is not None:

        def read_again(**options: Any) -> ir.Graph:
            return for_generation(reread(**options), weight_bits)

        result.reread = read_again
    return result


def _with_last_logits(graph: ir.Graph) -> ir.Graph:
    """The rewrite rules then move the slice up, so that the other tokens' logits are never computed."""
    logits = graph.outputs.get("logits")
    if logits is None or not isinstance(logits.type, ir.TensorType) or logits.rank != 3:
        return graph
    with ir.Builder() as builder:
        results = ir.Replay().inline(graph, [builder.input(name, type) for name, type in graph.declared.items()])
        outputs = dict(zip(graph.outputs, results, strict=True))
        outputs["logits"] = outputs["logits"][:, -1:]
        return builder.finish(outputs, name=graph.name, metadata=graph.metadata, defaults=graph.defaults)


def has_block_weights(graph: ir.Graph) -> bool:
    """As ONNX Runtime's operator holds them, or as standard ONNX does."""
    ops = (node.op for node in graph.walk())
    return any(isinstance(op, BlockMatMul) or (isinstance(op, Dequantize) and op.block_size) for op in ops)


def has_caches(graph: ir.Graph) -> bool:
    return bool(find_pairing(graph).pairs)
