"""The manual's snippets and commands really run, in a folder that has the files they name, and its links hold."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support.language_models import write_chat_folder
from support.processes import output_of, start_python
from support.stand_ins import run_script, stand_in_checkout

import netkiln
from netkiln import plugins
from netkiln.quantize import Parameters

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/tensorflow_formats/cases"
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)```", re.DOTALL | re.MULTILINE)
SCRIPT = re.compile(r"(PYTHONPATH=tests )?python ")
COMMAND = "try: netkiln.cli.main({})\nexcept SystemExit as exit: assert not exit.code\n"
MARKS = {"batch.md": ["slow"], "compare.md": ["slow"], "pytorch.md": ["slow"], "gpu.md": ["gpu"]}
FIXTURES = {"batch.md": "private_ray", "gpu.md": "real_gpu"}
SMALLER = {
    "build_zoo.py": "minilm",
    "clients.py": "magika rapidocr silero_vad --rounds 1",
    "finder.py": "--draws 4 --seconds 0.001",
    "published.py": "oww_mel",
    "race.py": "--seconds 0.01 --rounds 1",
    "int8_accuracy.py": "--crops 2",
    "perplexity.py": "--windows 1",
    "check.py": "relu",
    "fuzz_reader.py": "-runs=50",
}
"""The arguments that cut a script's work down."""


def blocks(language):
    return [code for text in PAGES.values() for kind, code in BLOCK.findall(text) if kind == language]


def script_of(text):
    """A page's Python and its `netkiln` commands, in order."""
    script = ""
    for language, code in BLOCK.findall(text):
        if language == "python":
            script += code
        elif language == "sh":
            commands = (shlex.split(line, comments=True) for line in code.splitlines() if line.startswith("netkiln "))
            script += "".join(COMMAND.format(words[1:]) for words in commands)
    return script


SHELL_LINES = [line.partition(" #")[0].strip() for code in blocks("sh") for line in code.splitlines()]
INLINE = [span for text in PAGES.values() for span in re.findall(r"`([^`\n]+)`", BLOCK.sub("", text))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Those that the snippets name."""
    import pyarrow as pa
    from PIL import Image
    from pyarrow import parquet

    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(CASES / "tflite/dense_without_bias/model.tflite", folder)
    shutil.copy(CASES / "tensorflow/keras_cnn/model.pb", folder)
    shutil.copytree(CASES / "tensorflow/saved_shards_and_signatures/model.saved", folder / "saved_model")
    graph = netkiln.load(shutil.copy(ROOT / "examples/digits.onnx", folder / "model.onnx"))
    for name in ("model.mlpackage", "copy.nnef"):
        netkiln.save(graph, folder / name)
    write_chat_folder(folder / "smollm2")
    images = np.load(ROOT / "examples/digits.npz")["image"]
    for name in ("calibration", "rows"):
        (folder / name).mkdir()
    np.save(folder / "calibration/first.npy", images[:32])
    (folder / "photos").mkdir()
    for number, image in enumerate(images[:4]):
        Image.fromarray((image.squeeze() * 255).astype(np.uint8)).save(folder / f"photos/{number}.png")
    np.savez(folder / "test.npz", image=images[32:64])
    parquet.write_table(pa.table({"image": images[:4].tolist()}), folder / "rows/first.parquet")
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[getattr(pytest.mark, mark) for mark in MARKS.get(page.name, ())])
        for page, text in PAGES.items()
        if script_of(text) and page.name != "edge.md"  # test_walk_through.py runs that
    ],
)
def test_snippets_run(page, request, tmp_path, monkeypatch):
    if page.name in FIXTURES:
        request.getfixturevalue(FIXTURES[page.name])
    if page.name == "gpu.md":  # a machine with a GPU may lack the extras that the other files need
        monkeypatch.chdir(ROOT)
    else:
        monkeypatch.chdir(shutil.copytree(request.getfixturevalue("files"), tmp_path / "work"))
    assert output_of(start_python(f"import netkiln.cli\n{script_of(PAGES[page])}print('done')")).endswith("done")


@pytest.mark.slow
def test_the_snippets_for_a_gpu_run_in_the_interpreter(interpreted, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(script_of(PAGES[ROOT / "docs/gpu.md"]), {})
    assert interpreted.sources


@pytest.mark.slow
@pytest.mark.parametrize("line", dict.fromkeys(filter(SCRIPT.match, SHELL_LINES + INLINE)))
def test_scripts_run(line, tmp_path):
    smaller = [arguments for script, arguments in SMALLER.items() if f"/{script}" in line]
    assert run_script(" ".join([line, *smaller]), stand_in_checkout(tmp_path))


def test_ci_runs_the_commands_that_set_up_and_test():
    ci = (ROOT / ".ci/run").read_text().replace('"', "")
    others = {line for line in SHELL_LINES if not line.startswith("netkiln ") and not SCRIPT.match(line)}
    assert {line for line in others if line not in ci} == {".ci/gpu"}


def test_blocks_of_data_are_valid_and_no_other_hides_code(tmp_path):
    for code in blocks("json"):
        (tmp_path / "parameters.json").write_text(code)
        assert Parameters.load(tmp_path / "parameters.json").layers
    for code in blocks("toml"):
        assert plugins.GROUP in tomllib.loads(code)["project"]["entry-points"]
    kinds = {kind for text in PAGES.values() for kind, _ in BLOCK.findall(text)}
    assert kinds <= {"python", "sh", "json", "toml", "text", "dockerfile"}
    assert not [code for code in blocks("text") if re.search(r"(?m)^(netkiln|import|from|class) |python ", code)]


def test_a_dockerfiles_commands_run(tmp_path):
    for recipe in blocks("dockerfile"):
        (line,) = re.findall(r"RUN netkiln ([^\\&\n]*)", recipe)
        words = shlex.split(re.sub(r"\S+\.onnx", "MODEL", line))
        words[words.index("MODEL")] = str(ROOT / "examples/digits.onnx")
        assert output_of(start_python(f"import netkiln.cli\n{COMMAND.format(words)}", NETKILN_CACHE_DIR=tmp_path))


def test_the_readme_lists_the_extras_and_no_page_names_another():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    assert [extra for extra in extras if f"`{extra}`" not in PAGES[ROOT / "README.md"]] == []
    named = re.findall(r"pip install .(?:netkiln|\.)\[([\w,]+)\]", "".join(PAGES.values()))
    assert set(",".join(named).split(",")) <= extras


def test_links_and_paths_hold_and_the_readme_leads_to_every_page():
    def anchors(text):
        headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", text))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", BLOCK.sub("", text)):
            target = (page.parent / file).resolve() if file else page
            assert target.exists() and (not anchor or anchor in anchors(PAGES[target])), f"{page.name}: {file}#{anchor}"
    paths = re.findall(r"(?<!\S)(?:tests|benchmarks|tools|src)/[\w./]*", " ".join(INLINE))
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]
    ] == []


@pytest.mark.slow
def test_the_table_of_operators_is_current():
    generated = output_of(start_python("import netkiln.cli; netkiln.cli.main(['ops', '--markdown'])", PYTHONUTF8=1))
    assert generated == (ROOT / "docs/operators.md").read_text("utf-8").strip(), "run `netkiln ops --markdown` again"
