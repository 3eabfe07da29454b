"""docs/edge.md really runs, on the published model, and prints what the page shows."""

import re
import shlex
from pathlib import Path

import pytest
from support.processes import output_of, start_python
from support.stand_ins import run_script

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"^```(\w+)\n(.*?)```", (ROOT / "docs/edge.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
COMMAND = "try: netkiln.cli.main({})\nexcept SystemExit as exit: assert not exit.code\n"
FACE = re.compile(r"a face (\d+) wide at (\d+), (\d+), with probability ([\d.]+)")
END = "<end of a block>"


def printed_by_blocks():
    """Runs the page in this folder. For each block of text on it: what the block before printed."""
    script = "import netkiln.cli\n"
    for language, code in BLOCKS:
        if language == "python":
            script += code
        elif code.startswith("netkiln "):
            script += COMMAND.format(shlex.split(code)[1:])
        script += f"print({END!r})\n"
    outputs = output_of(start_python(script)).split(END)
    return [outputs[at - 1].strip() for at, (language, _) in enumerate(BLOCKS) if language == "text"]


def words(text):
    """Without the numbers and the widths of weights, which vary with the CPU."""
    return set(re.findall(r"[a-z_.]{3,}", text)) - {"..."}


@pytest.mark.slow
def test_the_page_runs_and_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    run_script(BLOCKS[0][1].strip(), tmp_path)
    shown, printed = [code for language, code in BLOCKS if language == "text"], printed_by_blocks()
    faces = []
    for on_the_page, got in zip(shown, printed, strict=True):
        if found := FACE.fullmatch(got):
            faces.append([float(number) for number in found.groups()])
            wanted = [float(number) for number in FACE.match(on_the_page).groups()]
            assert faces[-1][:3] == pytest.approx(wanted[:3], abs=12)
            assert faces[-1][3] > 0.5  # MediaPipe's threshold
        else:
            lines = on_the_page.splitlines()
            assert words(lines[0] + " " + lines[-1]) <= words(got)
    _, on_the_cpu, _, in_c = faces
    assert in_c == on_the_cpu
