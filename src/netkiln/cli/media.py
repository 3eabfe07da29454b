"""The options that say how pictures and sounds become inputs, declared once for every command that reads them."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from netkiln.media import Preprocessing, with_config_from
from netkiln.media.preprocessing import ChannelOrder, Layout, Resize

if TYPE_CHECKING:
    from netkiln.quantize import Media


def _preprocessing(
    size: Annotated[
        str | None, typer.Option(metavar="H,W", help="Of a picture; or a sound's samples in a run.")
    ] = None,
    resize: Annotated[Resize | None, typer.Option(help="How a picture gets that size; by default stretch.")] = None,
    layout: Annotated[Layout | None, typer.Option(help="Needed only if the input's shape does not show it.")] = None,
    channel_order: Annotated[ChannelOrder | None, typer.Option(help="By default rgb.")] = None,
    mean: Annotated[str | None, typer.Option(metavar="M[,M,M]", help="Taken from each pixel (0 to 255).")] = None,
    scale: Annotated[str | None, typer.Option(metavar="S[,S,S]", help="Then divides it; with no mean, 255.")] = None,
    sample_rate: Annotated[int | None, typer.Option(min=1, help="Sounds are resampled to this rate.")] = None,
    preprocessor: Annotated[
        Path | None, typer.Option(help="A preprocessor_config.json; by default, one in the folder or by the model.")
    ] = None,
) -> Preprocessing:
    return Preprocessing(
        size=_numbers(size, int, "--size", "224,224"),
        resize=resize,
        layout=layout,
        channel_order=channel_order,
        mean=_numbers(mean, float, "--mean", "123.7,116.3,103.5"),
        scale=_numbers(scale, float, "--scale", "58.4,57.1,57.4"),
        sample_rate=sample_rate,
        config=preprocessor,
    )


def _numbers(text: str | None, kind: Callable[[str], Any], option: str, example: str) -> Any:
    try:
        return None if text is None else tuple(kind(word) for word in re.split("[,x]", text))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not of the form {example}", param_hint=option) from None


def takes_media(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options above, which reach it as its one parameter `preprocessing`."""
    own = dict(inspect.signature(command, eval_str=True).parameters)
    del own["preprocessing"]
    added = inspect.signature(_preprocessing).parameters

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        preprocessing = _preprocessing(**{name: arguments.pop(name) for name in added})
        command(**arguments, preprocessing=preprocessing)

    # Typer learns a command's options from its signature and its annotations.
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own.values(), *added.values())]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapped


Fill = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Another input of every picture or sound: a number, or a .npy file."),
]


def calibration_data(data: Path, model: Path, preprocessing: Preprocessing, fill: list[str] | None) -> "Media":
    """What `--data` and the options with it stand for, as `quantize` and `simulate` take it."""
    from netkiln.numpy_files import read_arrays
    from netkiln.quantize import Media

    others: dict[str, Any] = {}
    for setting in fill or ():
        name, _, value = setting.rpartition("=")
        if not name:
            raise typer.BadParameter(f"{setting!r} is not of the form state=0", param_hint="--fill")
        try:
            others[name] = float(value)
        except ValueError:
            others[name] = read_arrays(Path(value))
    return Media(data, with_config_from([data, model.parent], preprocessing), others)
