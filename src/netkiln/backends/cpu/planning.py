"""Plans a graph for a CPU, by offering each of its nodes to the CPU's templates."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.quantizing import ToByte
from netkiln.backends.cpu.previews import WORTH_PREVIEWS, Previews
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import quantizing
from netkiln.backends.cpu.templates.attention.plan import claim_attention
from netkiln.backends.cpu.templates.compaction import claim_non_zero
from netkiln.backends.cpu.templates.convolution import claim_channel_mixing, claim_conv
from netkiln.backends.cpu.templates.pooling import claim_pool
from netkiln.backends.cpu.templates.product import integers
from netkiln.backends.cpu.templates.product.experts import claim_expert
from netkiln.backends.cpu.templates.product.matrices import claim_blocks, claim_contract
from netkiln.backends.cpu.templates.product.tied import block_products, claim_tied
from netkiln.backends.cpu.templates.ranking.plan import claim_order, claim_suppression
from netkiln.backends.cpu.templates.recurrence.plan import TwoLayers, claim_recurrence, with_layers_paired
from netkiln.backends.cpu.templates.running.plan import claim_prefix, claim_running
from netkiln.backends.cpu.templates.sampling.plan import claim_sample
from netkiln.backends.cpu.templates.settings import CpuPrecision, Settings
from netkiln.backends.cpu.templates.softmax.plan import claim_log_sum_exp, claim_softmax
from netkiln.backends.cpu.templates.trees.plan import claim_forest
from netkiln.backends.cpu.templates.wishes import Wishing, wished_layouts
from netkiln.ir import Node, Value
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.detection import NonMaxSuppression
from netkiln.ops.experts import ExpertMatMul
from netkiln.ops.indexing import GatherElements, NonZero
from netkiln.ops.normalization import LogSoftmax, Softmax
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.ops.quantization import BlockMatMul, Dequantize, IntegerConv, IntegerMatMul, Quantize
from netkiln.ops.ranking import TopIndices
from netkiln.ops.recurrent import Recurrent
from netkiln.ops.reductions import Cumulative, ReduceLogSumExp
from netkiln.ops.resize import Resize
from netkiln.ops.sampling import Sample
from netkiln.ops.spatial import DepthToSpace
from netkiln.ops.trees import Forest
from netkiln.plan.estimates import Caches
from netkiln.plan.gathers import claim_gather_elements
from netkiln.plan.layout import Layout
from netkiln.plan.lowering import lower
from netkiln.plan.planner import OnKernel, plan_launches
from netkiln.plan.resizing import claim_depth_to_space, claim_resize
from netkiln.plan.transposed import claim_transposed


def plan(
    graph: ir.Graph,
    target: Target,
    *,
    precision: CpuPrecision = "fp32",
    templates: bool = True,
    on_kernel: OnKernel | None = None,
    on_lowered: Callable[[ir.Graph], None] | None = None,
) -> ir.Graph:
    """The graph as `plan/launch.py` describes it. It must have no sequences or optionals, and known ranks."""
    settings, graph = Settings(target, precision), with_layers_paired(graph)
    wishing = Wishing(layouts=wished_layouts(graph, target.lanes))
    products = block_products(graph)
    previews = Previews(on_kernel) if on_kernel and len(graph.nodes) >= WORTH_PREVIEWS else None

    def claim(node: Node) -> Value | Sequence[Value] | None:
        if previews is not None:
            previews.note(node)
        if isinstance(node.op, ir.Gather):
            return claim_tied(node.op, node.operands[0], node.operands[1], products, settings)
        return _claim(node, settings, wishing.current)

    lowered = lower(graph, claim if templates else lambda node: None, wishing)
    if on_lowered is not None:
        on_lowered(lowered)
    return plan_launches(lowered, Caches(target.l2_bytes, target.l3_bytes), on_kernel)


def _claim(node: Node, settings: Settings, wish: Layout | None) -> Value | Sequence[Value] | None:
    """`wish` is the layout in which the node's result will be read, if that is known."""
    operands, target = node.operands, settings.target
    match node.op:
        case ir.Contract() as op:
            mixed = claim_channel_mixing(op, operands[0], operands[1], settings)
            return claim_contract(op, operands[0], operands[1], settings) if mixed is None else mixed
        case Conv() as op:
            return claim_conv(op, *operands, settings=settings, wish=wish, implementation=node.implementation)
        case ConvTranspose() as op:
            return claim_transposed(op, *operands, wanted=node.output.shape[2:], wish=wish)
        case Softmax() | LogSoftmax() as op:
            return claim_softmax(op, operands[0], target)
        case ReduceLogSumExp() as op:
            return claim_log_sum_exp(op, operands[0])
        case MaxPool() | SumPool() as op:
            return claim_pool(op, operands[0], target, wish)
        case Resize() as op:
            return claim_resize(op, operands[0], (*node.inputs, None)[1])
        case DepthToSpace() as op:
            return claim_depth_to_space(op, operands[0])
        case Quantize() as op:
            return quantizing.claim_quantize(op, operands[0], operands[1], *node.inputs[2:])
        case Dequantize() as op:
            return quantizing.claim_dequantize(op, operands[0], operands[1], *node.inputs[2:])
        case ToByte() as op:
            return quantizing.claim_table(op, node, target)
        case ir.Cast() as op:
            return quantizing.claim_cast(op, operands[0])
        case IntegerMatMul():
            return integers.claim_matmul(operands[0], operands[1], *node.inputs[2:], target=target)
        case IntegerConv() as op:
            return integers.claim_conv(op, operands[0], operands[1], *node.inputs[2:], target=target, wish=wish)
        case BlockMatMul() as op:
            return claim_blocks(op, *operands, settings=settings)
        case ExpertMatMul() as op:
            return claim_expert(op, operands[0], operands[1], *node.inputs[2:], settings=settings)
        case Forest() as op:
            return claim_forest(op, *operands)
        case ir.Sort(axis, descending):
            return claim_order(operands[0], axis, operands[0].shape[axis], descending, target)
        case TopIndices(count, axis, largest):
            return claim_order(operands[0], axis, count, largest, target)
        case NonMaxSuppression() as op:
            return claim_suppression(op, *operands, target=target)
        case GatherElements() as op:
            return claim_gather_elements(op, *operands)
        case Recurrent() | TwoLayers() as op:
            return claim_recurrence(op, node.inputs, target)
        case Sample() as op:
            return claim_sample(op, *operands)
        case NonZero():
            return claim_non_zero(operands[0])
        case Cumulative() as op:
            return claim_running(op, operands[0])
        case ir.Prefix() as op:
            return claim_prefix(op, operands[0])
        case (Attention() as op) | GatedAttention(op):
            return claim_attention(op, *operands, settings=settings, heads_first=wish == "first")
    return None
