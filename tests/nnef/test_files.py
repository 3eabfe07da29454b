"""Tensor files, folders and archives, sound and damaged."""

import gzip
import mmap
import random
import shutil
import struct
import tarfile

import numpy as np
import pytest
from damage.mutation import mutated
from support.downloads import as_download
from support.nnef_models import CASES, assert_agree, by_netkiln, floats, write_model

import netkiln
from netkiln import errors
from netkiln.formats.nnef import storage
from netkiln.formats.nnef.tensors import decode_tensor, encode_tensor

INPUTS = {"x": floats(40, 50)}


def weighted(folder, label="w"):
    folder.mkdir()
    body = f"w = variable(shape = [40, 50], label = '{label}'); y = x * w;"
    return write_model(folder, body, INPUTS, w=INPUTS["x"])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.uint16, np.int64, np.bool_])
def test_tensor_files_are_those_of_khronos(dtype, tmp_path):
    nnef = pytest.importorskip("nnef")
    array = (floats(3, 7) > 0).astype(dtype)
    with (tmp_path / "t.dat").open("wb") as file:
        nnef.write_tensor(file, array)
    content = (tmp_path / "t.dat").read_bytes()
    assert encode_tensor(array) == content
    np.testing.assert_array_equal(decode_tensor(memoryview(content)), array, strict=True)


def test_items_narrower_than_a_byte():
    header = struct.pack("<4sII8III76x", b"\x4e\xef\x01\x00", 2, 1, 3, *[0] * 7, 4, 3)
    assert decode_tensor(memoryview(header + b"\x7f\x80")).tolist() == [7, -1, -8]


def test_an_older_file_marks_signed_integers_with_a_flag(tmp_path):
    nnef = pytest.importorskip("nnef")
    content = struct.pack("<4sII8IIII72x", b"\x4e\xef\x01\x00", 2, 1, 2, *[0] * 7, 8, 1, 1) + b"\x7f\x80"
    (tmp_path / "t.dat").write_bytes(content)
    with (tmp_path / "t.dat").open("rb") as file:
        np.testing.assert_array_equal(decode_tensor(memoryview(content)), nnef.read_tensor(file), strict=True)


@pytest.mark.parametrize(("length", "extent"), [(4000, 1000), (8, 2**32 - 1), (2**32 - 4, 2**30 - 1)])
def test_a_size_beyond_the_file_is_refused(length, extent, tmp_path):
    header = struct.pack("<4sII8III76x", b"\x4e\xef\x01\x00", length, 1, extent, *[0] * 7, 32, 0)
    (weighted(tmp_path / "m") / "w.dat").write_bytes(header + bytes(8))
    with pytest.raises(errors.ModelError, match=r'"w.dat": the shape .* needs'):
        netkiln.load(tmp_path / "m")


@pytest.mark.parametrize("name", ["m.nnef", "m.tar", "m.nnef.tgz", "m.tar.gz"])
def test_weights_are_mapped_from_every_kind_of_file(name, tmp_path):
    netkiln.save(netkiln.load(weighted(tmp_path / "source")), tmp_path / name)
    assert_agree(by_netkiln(tmp_path / name, INPUTS), [INPUTS["x"] ** 2])
    owner = netkiln.load(tmp_path / name).outputs["y"].node.inputs[1].constant()
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_an_archive_may_hold_the_folder_and_the_text_may_be_named(tmp_path):
    folder = weighted(tmp_path / "m")
    for path in (shutil.make_archive(tmp_path / "m", "gztar", tmp_path, "m"), folder / "graph.nnef"):
        assert_agree(by_netkiln(path, INPUTS), [INPUTS["x"] ** 2])


def test_paths_and_links_that_leave_the_folder_are_refused(tmp_path):
    other = weighted(tmp_path / "other")
    linked = weighted(tmp_path / "linked", "link")
    (linked / "link.dat").symlink_to(other / "w.dat")
    for folder in (weighted(tmp_path / "climbing", "../other/w"), linked):
        with pytest.raises(errors.ModelError, match="outside the folder"):
            netkiln.load(folder)


def test_a_download_cache_of_links_loads(tmp_path):
    assert_agree(by_netkiln(as_download(weighted(tmp_path / "m"), tmp_path), INPUTS), [INPUTS["x"] ** 2])


def test_crlf_byte_order_marks_and_names_beyond_ascii(tmp_path):
    text = """version 1.0; # größe
        graph g(größe) -> (y) { größe = external(shape = [2]);
        w = variable(shape = [2], label = '層/é'); y = add(größe, w); }"""
    quantization = '# é\n"w": linear_quantize(min = 0.0, max = 510.0, bits = 8);\n'
    (folder := tmp_path / "模型").mkdir()
    (folder / "層").mkdir()
    (folder / "層/é.dat").write_bytes(encode_tensor(np.uint8([1, 2])))
    for name, content in (("graph.nnef", text), ("graph.quant", quantization)):
        (folder / name).write_text(content, "utf-8-sig", newline="\r\n")
    for path in (folder, shutil.make_archive(tmp_path / "模型", "gztar", folder)):
        assert_agree(by_netkiln(path, {"größe": np.float32([1, 1])}), [np.float32([3, 5])])


@pytest.mark.parametrize(
    ("name", "kind", "size", "message"),
    [
        ("../w.dat", tarfile.REGTYPE, 0, "outside the folder"),
        ("/w.dat", tarfile.REGTYPE, 0, "outside the folder"),
        ("w.dat", tarfile.SYMTYPE, 0, "not a plain file"),
        ("w.dat", tarfile.LNKTYPE, 0, "not a plain file"),
        ("w.dat", tarfile.REGTYPE, 2**40, "damaged"),
        ("w.dat", tarfile.REGTYPE, -512, "damaged|no graph.nnef"),  # a newer tarfile ends the archive there
    ],
)
def test_bad_members_are_refused(name, kind, size, message, tmp_path):
    member = tarfile.TarInfo(name)
    member.type, member.size = kind, size
    headers = tarfile.TarInfo("first").tobuf() + member.tobuf(tarfile.GNU_FORMAT)
    (tmp_path / "m.tar").write_bytes(headers + bytes(1024))
    with pytest.raises(errors.ModelError, match=message):
        netkiln.load(tmp_path / "m.tar")


@pytest.mark.parametrize(
    ("limit", "name", "size", "count"),
    [
        ("FREE_UNPACKED", "w.dat", 8 << 20, 1),
        ("FREE_PARSED", "graph.nnef", 8 << 20, 1),
        ("FREE_PARSED", "w.dat", 0, 5000),
    ],
)
def test_an_archive_that_unpacks_too_far_is_refused(limit, name, size, count, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, limit, 1 << 16)
    member = tarfile.TarInfo(name)
    member.size = size
    (tmp_path / "m.tgz").write_bytes(gzip.compress((member.tobuf() + bytes(size)) * count))
    with pytest.raises(errors.ModelError, match="unpacks to more than"):
        netkiln.load(tmp_path / "m.tgz")


@pytest.mark.parametrize("source", sorted(CASES.glob("*/model.nnef.t*")), ids=lambda path: path.parent.name)
def test_a_damaged_archive_loads_or_is_refused(source, tmp_path):
    model, rng, refused = tmp_path / source.name, random.Random(0), 0
    for _ in range(50):
        model.write_bytes(mutated(source.read_bytes(), rng))
        try:
            netkiln.load(model)
        except netkiln.Error:
            refused += 1
    assert refused
