"""Operators that today's converter does not write, in models built by hand and judged by LiteRT; and damaged files."""

import functools

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.onnx_text import assert_same

import netkiln
from netkiln import reference
from netkiln.errors import UnsupportedError
from netkiln.formats.tflite.builtins import BUILTINS

rng = np.random.default_rng(0)
TANH, RELU = schema.ActivationFunctionType.TANH, schema.ActivationFunctionType.RELU


class State(tuple):
    """The shape of a variable tensor."""


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def model_of(name, inputs, options=None, result=np.float32, edit=lambda model: None):
    """A model of one operator, whose first input is the model's and whose others are constant."""
    tensors, buffers = [], [schema.BufferT()]

    def add(shape, dtype, **details):
        code = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        tensors.append(schema.TensorT(shape=list(shape), type=code, name=f"t{len(tensors)}", **details))
        return len(tensors) - 1

    def stored(x):
        if x is None or isinstance(x, State):
            return -1 if x is None else add(x, np.float32, isVariable=True)
        buffers.append(schema.BufferT(data=np.frombuffer(x.tobytes(), np.uint8)))
        return add(x.shape, x.dtype, buffer=len(buffers) - 1)

    given, outputs = [add(inputs[0].shape, inputs[0].dtype), *map(stored, inputs[1:])], [add((), result)]
    kind = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
    operator = schema.OperatorT(inputs=given, outputs=outputs, builtinOptions=options, builtinOptionsType=kind)
    number = getattr(schema.BuiltinOperator, name)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127))],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=outputs, operators=[operator])],
        buffers=buffers,
    )
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def lstm_inputs(x, *, entry=True, peepholes=False):
    def gates(*shape, count=4):
        return [floats(*shape) if entry else None, *(floats(*shape) for _ in range(count - 1))]

    spies = gates(5, count=3) if peepholes else [None] * 3
    return [x, *gates(5, 3), *gates(5, 5), *spies, *gates(5), None, None, State((2, 5)), State((2, 5))]


RNN_WEIGHTS = [floats(5, 3), floats(5, 5), floats(5), State((2, 5))]
CASES = [
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", lstm_inputs(floats(2, 4, 3)), schema.UnidirectionalSequenceLSTMOptionsT(TANH)),
    (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        lstm_inputs(floats(4, 2, 3), entry=False, peepholes=True),
        schema.UnidirectionalSequenceLSTMOptionsT(TANH, cellClip=0.5, timeMajor=True),
    ),
    ("LSTM", lstm_inputs(floats(2, 3), peepholes=True), schema.LSTMOptionsT(RELU)),
    ("RNN", [floats(2, 3), *RNN_WEIGHTS], schema.RNNOptionsT(TANH)),
    ("UNIDIRECTIONAL_SEQUENCE_RNN", [floats(2, 4, 3), *RNN_WEIGHTS], schema.SequenceRNNOptionsT(False, RELU)),
    ("L2_POOL_2D", [floats(1, 5, 6, 2)], schema.Pool2DOptionsT(strideW=2, strideH=1, filterWidth=3, filterHeight=2)),
    ("DILATE", [floats(2, 3), ints(3, 2), floats()]),
    ("DYNAMIC_UPDATE_SLICE", [floats(4, 5), floats(2, 3), ints(1, 4)]),
    ("EMBEDDING_LOOKUP", [ints(3, 0, 3), floats(4, 5)]),
    ("PRELU", [floats(2, 3), floats(3)]),
    ("RELU_0_TO_1", [floats(9)]),
    ("RELU_N1_TO_1", [floats(9)]),
    ("LOGICAL_NOT", [floats(5) > 0], None, np.bool_),
    ("RANK", [floats(2, 3)], None, np.int32),
    ("RESHAPE", [floats(2, 3)], schema.ReshapeOptionsT([-1, 2])),
    ("SOFTMAX", [floats(2, 3)], schema.SoftmaxOptionsT(0.3)),
    ("SQUEEZE", [floats(1, 3, 1)], schema.SqueezeOptionsT([-1])),
    ("STRIDED_SLICE", [floats(5, 6), ints(1, 2), ints(2, 3), ints(1, 2)], schema.StridedSliceOptionsT(offset=True)),
    ("FAKE_QUANT", [floats(19)], schema.FakeQuantOptionsT(-1.1, 0.7, 4)),
    ("DIV", [ints(7, -7, 1), ints(2, 2, -3)], schema.DivOptionsT(), np.int32),
    ("SUB", [floats(9), floats(9)], schema.SubOptionsT(schema.ActivationFunctionType.RELU_N1_TO_1)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_answers_match_litert(case, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(model_of(*case))
    judge = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    judge.allocate_tensors()
    judge.set_tensor(0, x := case[1][0])
    judge.invoke()
    (got,) = reference.evaluate(netkiln.load(path), {"t0": x}).values()
    assert_same(got, judge.get_tensor(judge.get_output_details()[0]["index"]))


def make_sparse(model):
    """Blocks of 1 by 2, in columns 0 and 2 of the first row and column 1 of the third."""
    rows, block = schema.DimensionMetadataT(denseSize=3), schema.DimensionMetadataT(denseSize=2)
    vector = schema.SparseIndexVector.Int32Vector
    segments, indices = schema.Int32VectorT([0, 2, 2, 3]), schema.Int32VectorT([0, 2, 1])
    columns = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR, 0, vector, segments, vector, indices)
    weights = model.subgraphs[0].tensors[1]
    weights.shape, weights.sparsity = [3, 6], schema.SparsityParametersT([0, 1, 2], [1], [rows, columns, block])
    return weights


def test_sparse_blocks_are_made_dense(tmp_path):
    x, values = np.zeros((3, 6), np.float32), np.arange(1, 7, dtype=np.float32)
    (path := tmp_path / "model.tflite").write_bytes(model_of("ADD", [x, values], edit=make_sparse))
    (got,) = reference.evaluate(netkiln.load(path), {"t0": x}).values()
    assert got.tolist() == [[1, 2, 0, 0, 3, 4], [0, 0, 0, 0, 0, 0], [0, 0, 5, 6, 0, 0]]


def test_four_bit_weights_are_unpacked_low_half_first(tmp_path):
    def make_narrow(model):
        weights = model.subgraphs[0].tensors[1]
        weights.shape, weights.type = [2, 2], schema.TensorType.INT4
        weights.quantization = schema.QuantizationParametersT(scale=[0.5, 2.0], zeroPoint=[0, 0])

    x, packed = np.eye(2, dtype=np.float32), np.array([0xF1, 0x78], np.uint8)
    (path := tmp_path / "model.tflite").write_bytes(model_of("FULLY_CONNECTED", [x, packed], edit=make_narrow))
    assert netkiln.compile(path).run({"t0": x})["t2"].T.tolist() == [[0.5, -0.5], [-16, 14]]


def test_most_builtins_are_read_and_another_is_refused_by_name(tmp_path):
    assert len(BUILTINS) >= 130
    assert BUILTINS.keys() <= vars(schema.BuiltinOperator).keys()
    (path := tmp_path / "model.tflite").write_bytes(model_of("SKIP_GRAM", [floats(2)]))
    with pytest.raises(UnsupportedError, match="SKIP_GRAM"):
        netkiln.load(path)


def test_a_scale_of_zero_means_no_quantisation(tmp_path):
    def add_scales(model):
        for tensor in model.subgraphs[0].tensors:
            tensor.quantization = schema.QuantizationParametersT(scale=[0.0], zeroPoint=[0])

    (path := tmp_path / "model.tflite").write_bytes(model_of("ADD", [ints(1), ints(2)], None, np.int32, add_scales))
    assert reference.evaluate(netkiln.load(path), {"t0": ints(5)})["t2"].tolist() == [7]


def use_own_output(model):
    model.subgraphs[0].operators[0].inputs = [0, 2]


def call_itself(model):
    model.operatorCodes[0] = schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.IF)
    operator = model.subgraphs[0].operators[0]
    operator.builtinOptions, operator.builtinOptionsType = schema.IfOptionsT(), schema.BuiltinOptions.IfOptions
    operator.inputs = [0, 0]


def claim_bytes_beyond_the_file(model):
    model.buffers[1] = schema.BufferT(offset=64, size=2**40)
    model.subgraphs[0].tensors[1].shape = [2**19, 2**19]


def claim_huge_sparse_tensor(model):
    make_sparse(model).shape = [2**15, 2**15]


def claim_many_sparse_rows(model):
    weights = make_sparse(model)
    weights.shape[0] = weights.sparsity.dimMetadata[0].denseSize = 2**25


def share_one_subgraph(model):
    def packed_once(part):
        part.Pack = functools.cache(part.Pack)
        return part

    model.subgraphs[0].tensors += [packed_once(schema.TensorT())] * 2000
    model.subgraphs = [packed_once(model.subgraphs[0])] * 2000


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (use_own_output, "no earlier operator gives it"),
        (call_itself, "contain themselves"),
        (claim_bytes_beyond_the_file, "bytes of data, which do not make"),
        (claim_huge_sparse_tensor, "too large"),
        (claim_many_sparse_rows, "bytes of data, which do not make"),
        (share_one_subgraph, "more than its bytes can hold"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(edit, message, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(model_of("ADD", [floats(1), floats(6)], edit=edit))
    with pytest.raises(netkiln.Error, match=message):
        netkiln.load(path)


def test_a_cut_file_is_refused(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(model_of("ABS", [floats(1)])[:100])
    with pytest.raises(netkiln.Error, match="truncated"):
        netkiln.load(path)
