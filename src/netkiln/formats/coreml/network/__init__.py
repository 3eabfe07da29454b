"""The neural-network flavour of Core ML. Its layers compute in float32, mostly by way of MIL's operators."""

from collections.abc import Mapping

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.coreml.features import is_image
from netkiln.formats.coreml.nesting import block_limits
from netkiln.formats.coreml.network import image_layers, recurrent_layers, tensor_layers  # noqa: F401 (fill the table)
from netkiln.formats.coreml.network.blobs import CONTROL, Blobs, kind_of, within
from netkiln.formats.coreml.network.table import LAYERS, floats
from netkiln.formats.coreml.rows.control import classify
from netkiln.formats.coreml.schema import Message, enum_name
from netkiln.ir import Value


def class_labels(network: Message) -> list[str] | list[int]:
    return list(network.stringClassLabels.vector) or list(network.int64ClassLabels.vector)


def run_network(network: Message, description: Message, features: Mapping[str, Value]) -> Mapping[str, Value]:
    """Every blob that the network names."""
    kinds = [kind_of(layer) for layer in within(network.layers)]
    if lacking := sorted(set(kinds) - LAYERS.keys() - CONTROL):
        raise UnsupportedError(f"these layers are not supported: {', '.join(lacking)}")
    has_five_axes = enum_name(network, "arrayInputShapeMapping") == "RANK5_ARRAY_MAPPING"
    blobs = Blobs(block_limits(len(kinds)), {})
    for feature in description.input:
        x = features[feature.name].astype(ir.F32)
        if is_image(feature):
            x = _preprocessed(network, feature, x)
            x = x if enum_name(network, "imageInputShapeMapping") == "RANK4_IMAGE_MAPPING" else x[None]
        elif has_five_axes:
            x = x.reshape(1, 1, x.size, 1, 1) if x.rank < 3 else x.unsqueeze(*range(5 - x.rank))
        blobs[feature.name] = x if x.rank else x[None]
    blobs.run(network.layers)
    if network.DESCRIPTOR.name == "NeuralNetworkClassifier":
        chances = blobs[network.labelProbabilityLayerName or network.layers[-1].output[0]]
        names = description.predictedFeatureName, description.predictedProbabilitiesName
        blobs.update(zip(names, classify(chances, ir.constant(class_labels(network))), strict=True))
    for feature in description.output if has_five_axes else ():
        blobs[feature.name] = _as_described(blobs[feature.name], tuple(feature.type.multiArrayType.shape))
    return {name: value for name, value in blobs.items() if isinstance(name, str)}


def _as_described(y: Value, shape: tuple[int, ...]) -> Value:
    """In the old scheme, an output described as [C] or [C, H, W] loses its other axes if they are 1."""
    if y.rank == 5 and len(shape) == 3 and y.shape[:2] == (1, 1):
        return y[0, 0]
    return y.reshape(*shape) if shape == (y.size,) else y


def _preprocessed(network: Message, feature: Message, image: Value) -> Value:
    for step in network.preprocessing:
        if step.featureName not in ("", feature.name):
            continue
        if step.HasField("meanImage"):
            image = image - floats(step.meanImage.meanImage).reshape(*image.shape)
        else:
            scaler, space = step.scaler, enum_name(feature.type.imageType, "colorSpace")
            colours = [scaler.redBias, scaler.greenBias, scaler.blueBias]
            biases = {"RGB": colours, "BGR": colours[::-1]}.get(space, [scaler.grayBias])
            image = image * (scaler.channelScale or 1.0) + floats(biases)[:, None, None]
    return image
