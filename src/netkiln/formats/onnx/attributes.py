"""Every attribute that a node sets is used, harmless or refused, so that none can be dropped in silence.

A node's attributes note which of them its reader looked up. Any other must be listed here, or have its default value.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from netkiln.errors import UnsupportedError
from netkiln.formats.onnx.functions import domain_of
from netkiln.formats.onnx.library import attribute_value, onnx

_FROM_WEIGHTS = "the weights' shape gives it"
_WIDE_ENOUGH = "the arithmetic is in float32, or in float64 for float64 data"
_ONE_SCALE = "a single scale serves the whole tensor"
_ONE_TYPE = "only the one for the element type in hand applies"

# Each line has the operators, the attributes, and why a reader may leave those unread.
_STANDARD = [
    ("Conv ConvTranspose ConvInteger QLinearConv DeformConv", "kernel_shape", _FROM_WEIGHTS),
    ("RNN GRU LSTM", "hidden_size", _FROM_WEIGHTS),
    ("RNN GRU LSTM", "output_sequence", "it only says whether the first output is optional"),
    ("Gemm", "broadcast", "the third input broadcasts wherever it must"),
    ("TopK", "sorted", "the sorted order is one of those allowed"),
    ("Dropout", "ratio seed is_test", "outside training nothing is dropped"),
    ("BatchNormalization", "momentum", "outside training the moments do not change"),
    ("LayerNormalization RMSNormalization GroupNormalization Range", "stash_type", _WIDE_ENOUGH),
    ("Attention", "softmax_precision", _WIDE_ENOUGH),
    ("Attention", "q_num_heads kv_num_heads", "inputs of rank 4 show their heads"),
    ("RotaryEmbedding", "num_heads", "an input of rank 4 shows its heads"),
    ("Attention", "qk_matmul_output_mode", "it matters only to the output of scores"),
    ("MaxPool", "storage_order", "it matters only to the output of indices"),
    ("MaxUnpool", "kernel_shape strides pads", "they give the output's shape only where no input does"),
    ("Resize", "keep_aspect_ratio_policy", "it applies to sizes, and not to scales"),
    ("Cast CastLike", "saturate round_mode", "they apply only to 8-bit floats"),
    ("QuantizeLinear DequantizeLinear", "axis block_size", _ONE_SCALE),
    ("Optional", "type", "an input gives the type"),
    ("LinearAttention", "chunk_size", "a hint on speed"),
    ("Split", "num_outputs", "the outputs are counted"),
]
_MICROSOFT = [
    ("FusedConv NhwcConv QLinearConv", "kernel_shape", _FROM_WEIGHTS),
    ("DynamicQuantizeLSTM", "hidden_size", _FROM_WEIGHTS),
    ("QuantizeLinear DequantizeLinear", "axis", _ONE_SCALE),
    ("RotaryEmbedding MRotaryEmbedding", "num_heads", "an input of rank 4 shows its heads"),
    ("RotaryEmbedding", "scale", "ONNX Runtime ignores it"),
    ("EmbedLayerNormalization", "mask_index_type", "ONNX Runtime gives the lengths whatever it says"),
    ("Attention", "rotary_embedding_dim", 'it matters only with "do_rotary", which is refused'),
    ("Attention QAttention MultiHeadAttention DecoderMaskedMultiHeadAttention", "mask_filter_value", "it needs a mask"),
    ("GroupQueryAttention", "rotary_interleaved", 'it matters only with "do_rotary"'),
    ("GroupQueryAttention", "kv_cache_bit_width", "it matters only to a quantised cache, which is refused"),
    ("GatherBlockQuantized", "bits", "an element type of 2 or 4 bits gives it"),
    ("MatMulBnb4", "training_mode", "it only chooses among ONNX Runtime's kernels"),
    ("LinearAttention", "chunk_size", "a hint on speed"),
]
_CLASSICAL = [
    ("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", "nodes_hitrates", "a hint on speed"),
    ("TreeEnsembleClassifier TreeEnsembleRegressor", "nodes_hitrates_as_tensor", "a hint on speed"),
    ("LinearClassifier", "multi_class", 'it says how the model was trained; "post_transform" gives the scores'),
    (
        "SVMClassifier SVMRegressor",
        "kernel_type kernel_params support_vectors",
        "with no vectors, it is linear",
    ),
    ("SVMClassifier", "prob_a prob_b", "they apply to pairs of classes, which only support vectors have"),
    ("Imputer", "replaced_value_float replaced_value_int64", _ONE_TYPE),
    ("CategoryMapper LabelEncoder", "default_int64 default_string", _ONE_TYPE),
    ("LabelEncoder", "default_float", _ONE_TYPE),
    ("CastMap", "max_map", "it matters only to the sparse form"),
]
HARMLESS = {
    (domain, operator, attribute): reason
    for domain, lines in {"": _STANDARD, "com.microsoft": _MICROSOFT, "ai.onnx.ml": _CLASSICAL}.items()
    for operators, attributes, reason in lines
    for operator in operators.split()
    for attribute in attributes.split()
}

_OPEN_ENDED = ("LayerNormalization", "SimplifiedLayerNormalization")
"""Operators whose schemas allow attributes of any name. Their readers look up those that have a meaning."""


class Attributes(Mapping[str, Any]):
    """A node's attributes, and the names that have been looked up in them, with or without success."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.looked_up: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.looked_up.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def is_harmless(node: onnx.NodeProto, attribute: str) -> bool:
    return (
        (domain_of(node), node.op_type, attribute) in HARMLESS
        or attribute == "consumed_inputs"  # a hint on reusing memory, which many operators had in opset 1
        or attribute.startswith("_")  # by custom, a tool's own note
        or (node.op_type, attribute) == ("Mystery", "op_type")  # it has chosen the reader
    )


def refuse_unread(node: onnx.NodeProto, attributes: Attributes) -> None:
    """Refuse a node whose reader has passed over an attribute that may change its results."""
    for attribute in node.attribute:
        if attribute.name in attributes.looked_up or is_harmless(node, attribute.name):
            continue
        if node.op_type in _OPEN_ENDED or _is_a_default(node.op_type, attribute):
            continue
        raise UnsupportedError(
            f'the attribute "{attribute.name}" is set, but netkiln knows no meaning for it in this operator and opset'
        )


def _is_a_default(operator: str, attribute: onnx.AttributeProto) -> bool:
    """Converters leave behind the attributes of other opsets. One with its default value asks for nothing."""
    return any(
        default.type == attribute.type and attribute_value(default) == attribute_value(attribute)
        for default in _defaults().get((operator, attribute.name), ())
    )


@functools.cache
def _defaults() -> Mapping[tuple[str, str], list[onnx.AttributeProto]]:
    found = defaultdict(list)
    schemas: list[Any] = list(onnx.defs.get_all_schemas_with_history())
    for schema in schemas:
        for name, attribute in schema.attributes.items():
            found[schema.name, name].append(attribute.default_value)
    return found
