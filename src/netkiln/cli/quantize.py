"""The commands that calibrate: `quantize` and `simulate`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import typer

import netkiln
from netkiln.cli import options as shared
from netkiln.cli.media import Fill, calibration_data, takes_media
from netkiln.cli.terminal import print_json, print_table, say
from netkiln.formats import format_to_write
from netkiln.media import Preprocessing

_DATA = typer.Option(help="A folder of pictures, WAV, .npy or .npz files, or one such file.", show_default=False)
Ranges = Annotated[Literal["minmax", "percentile", "mse"], typer.Option(help="How an activation's range is chosen.")]
Percentile = Annotated[float, typer.Option(help="For --ranges percentile.")]
PerChannel = Annotated[bool, typer.Option("--per-channel/--per-tensor", help="Which weights share a scale.")]
_SETTINGS = (
    "activation_bits",
    "weight_bits",
    "layer",
    "accumulator_bits",
    "rounding",
    "overflow",
    "power_of_two",
    "per_channel",
    "table_bits",
)
"""The options of `simulate` that describe the machine."""


@takes_media
def quantize(
    model: shared.ModelPath,
    out: shared.OutputPath,
    data: Annotated[Path | None, _DATA] = None,
    mode: Annotated[Literal["static", "dynamic", "weights"], typer.Option(help="What becomes integers.")] = "static",
    ranges: Ranges = "mse",
    percentile: Percentile = 99.99,
    per_channel: PerChannel = True,
    bias_correction: Annotated[bool, typer.Option(help="Add back the rounded weights' mean error.")] = True,
    weight_bits: Annotated[int, typer.Option(help="8 or 7, or 4 with --mode weights.")] = 8,
    group_size: Annotated[int, typer.Option(help="With --mode weights: rows that share a scale; 0 for all.")] = 32,
    min_snr: Annotated[
        float | None, typer.Option(help="Widen layers until the outputs reach this, in dB. Tuning aims for 20.")
    ] = None,
    tune: Annotated[bool, typer.Option(help="Tune for accuracy, with --mode static or weights.")] = True,
    prefer_7_bits: Annotated[
        bool | None, typer.Option(help="Tune weights to 7 bits. By default, if they are faster on this CPU.")
    ] = None,
    parameters: Annotated[Path | None, typer.Option(help="Use this parameter file, and do not calibrate.")] = None,
    opset: shared.Opset = None,
    json: shared.Json = False,
    fill: Fill = None,
    *,
    preprocessing: Preprocessing,
) -> None:
    """Write a model with 8- or 4-bit numbers, and its parameters beside it."""
    from netkiln.quantize import quantize

    format_to_write(out)
    result = quantize(
        model,
        data and calibration_data(data, model, preprocessing, fill),
        mode=mode,
        ranges=ranges,
        percentile=percentile,
        per_channel=per_channel,
        bias_correction=bias_correction,
        weight_bits=weight_bits,
        group_size=group_size,
        min_snr=min_snr,
        parameters=parameters,
        tune=tune,
        prefer_7_bits=prefer_7_bits,
        progress=True,
    )
    netkiln.save(result.graph, out, **shared.given(opset=opset))
    written = out.with_suffix(".quantization.json")
    if parameters is None or result.widened or written.resolve() != parameters.resolve():
        result.parameters.save(written)
    if json:
        return print_json(
            {"written": str(out), "parameters": str(written), "snr": result.snr, "widened": result.widened}
        )
    kinds = Counter((layer.input, layer.weights) for layer in result.parameters.layers.values())
    print_table(["input", "weights", ">layers"], [(*kind, count) for kind, count in kinds.items()])
    for name in result.widened:
        say(f"widened {name} to {result.parameters.layers[name].weights}")
    return say(f"wrote {out} and {written}" + ("" if result.snr is None else f"; the SNR is {result.snr:.1f} dB"))


@takes_media
def simulate(
    context: typer.Context,
    model: shared.ModelPath,
    data: Annotated[Path, _DATA],
    input: Annotated[Path | None, typer.Option(help="The file to run; by default the first sample.")] = None,
    dump: Annotated[Path | None, typer.Option(help="A folder for each layer's test vectors.")] = None,
    activation_bits: Annotated[int, typer.Option(help="8 or 16.")] = 8,
    weight_bits: Annotated[int, typer.Option(help="4, 7, 8 or 16.")] = 8,
    layer: Annotated[list[str] | None, typer.Option(metavar="NAME=A,W", help="One layer's two widths.")] = None,
    accumulator_bits: Annotated[int, typer.Option(help="8 to 48.")] = 32,
    rounding: Annotated[
        Literal["half-even", "half-up", "half-away", "floor", "truncate"], typer.Option(help="How a shift rounds.")
    ] = "half-even",
    overflow: Annotated[Literal["saturate", "wrap"], typer.Option(help="For a number that does not fit.")] = "saturate",
    power_of_two: Annotated[bool, typer.Option("--power-of-two", help="Rescale only by shifts.")] = False,
    per_channel: PerChannel = True,
    table_bits: Annotated[int, typer.Option(help="A look-up table has 2 to this many intervals.")] = 8,
    ranges: Ranges = "minmax",
    percentile: Percentile = 99.99,
    parameters: Annotated[
        Path | None, typer.Option(help="A parameter file from `quantize`, whose weights and widths are used.")
    ] = None,
    formats: Annotated[
        Path | None, typer.Option(help="Stored test vectors, whose formats and settings are used.")
    ] = None,
    json: shared.Json = False,
    fill: Fill = None,
    *,
    preprocessing: Preprocessing,
) -> None:
    """Run a model in bit-true fixed point, and show what each layer loses."""
    from netkiln.quantize import FixedPoint, Widths, simulate
    from netkiln.quantize.fixed_point.simulation import LIKE_THE_CPU

    sources = {name: context.get_parameter_source(name) for name in _SETTINGS}
    given = {name for name, source in sources.items() if source is not None and source.name != "DEFAULT"}
    if parameters is not None:
        accumulator_bits = accumulator_bits if "accumulator_bits" in given else LIKE_THE_CPU.accumulator_bits
        table_bits = table_bits if "table_bits" in given else LIKE_THE_CPU.table_bits
    settings = FixedPoint(
        Widths(activation_bits, weight_bits),
        {name: Widths(activations, weights) for name, activations, weights in map(_parse_layer, layer or ())},
        accumulator_bits,
        rounding,
        overflow,
        power_of_two,
        per_channel,
        table_bits,
    )
    samples = calibration_data(data, model, preprocessing, fill)
    result = simulate(
        model,
        samples,
        input,
        settings=settings if given else None,
        ranges=ranges,
        percentile=percentile,
        progress=True,
        parameters=parameters,
        formats=formats,
    )
    if dump is not None:
        result.dump(dump)
    if json:
        return print_json(result.manifest())
    rows = [
        (name, y.operator, y.bits, f"{y.scale:.4f}", y.radix, f"{y.snr:.1f}", y.saturated, y.accumulator_overflows)
        for name, y in result.layers.items()
    ]
    return print_table(
        ["~layer", "operator", ">bits", ">scale", ">radix", ">SNR dB", ">saturated", ">accumulator overflows"], rows
    )


def _parse_layer(setting: str) -> tuple[str, int, int]:
    name, _, widths = setting.rpartition("=")
    activations, _, weights = widths.partition(",")
    if not (name and activations.isdecimal() and weights.isdecimal()):
        raise typer.BadParameter(f"{setting!r} is not of the form conv1=16,8", param_hint="--layer")
    return name, int(activations), int(weights)
