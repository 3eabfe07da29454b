"""Files, guards, mutation and torch.compile."""

import subprocess
import sys

import numpy as np
import pytest

import netkiln

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
nn = torch.nn

from support.pytorch import Function, assert_close, exported, normal, run  # noqa: E402


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 2)
    ).eval()


def saved(folder, function, *args):
    torch.export.save(exported(function, args, axes=[0]), path := folder / "model.pt2")
    return path


def test_a_plain_file_is_read_without_pytorch(tmp_path):
    network = small_network().to(memory_format=torch.channels_last)
    path, x = saved(tmp_path, network, normal(2, 3, 5, 5)), normal(1, 3, 5, 5)
    script = "import netkiln, sys; netkiln.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert_close(run(netkiln.compile(path), x).values(), network(x))


def test_a_file_that_mutates_views_is_decomposed(tmp_path):
    def function(x, y):
        z = x.hardshrink()
        z[:, 1].zero_()
        y.add_(1)
        with torch.no_grad():
            return {"kept": z, "chosen": torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))}

    model = netkiln.compile(saved(tmp_path, function, normal(2, 3), normal(4)))
    x, y = normal(5, 3), normal(6)
    outputs = run(model, x, y)
    assert list(outputs) == ["args_1", "kept", "chosen"]
    assert_close(outputs.values(), [y, function(x, y)])


@pytest.mark.parametrize("stored", [False, True])
def test_the_exports_assumptions_are_checked(tmp_path, stored):
    def function(x):
        return x + 1 if x.shape[0] % 2 == 0 and x.shape[0] < 9 else x

    x = normal(4)
    model = netkiln.compile(saved(tmp_path, function, x) if stored else exported(function, (x,), axes=[0]))
    assert_close(run(model, normal(6)).values(), normal(6) + 1)
    for size in (5, 10):
        with pytest.raises(netkiln.Error, match="exported for inputs with"):
            run(model, normal(size))


@pytest.mark.parametrize("stored", [False, True])
def test_sizes_that_follow_from_another(tmp_path, stored):
    def function(x, longer, shorter):
        return longer[1:] + x, shorter + x[1:]

    size = torch.export.Dim("size", min=3, max=9)
    shapes = (({0: size}, {0: size + 1}, {0: size - 1}),)
    program = torch.export.export(Function(function), (normal(4), normal(5), normal(3)), dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "model.pt2")
    args = normal(6), normal(7), normal(5)
    assert_close(run(netkiln.compile(path if stored else program), *args).values(), function(*args))


def test_integer_inputs():
    class Head(nn.Module):
        def forward(self, x, count, scale):
            return x[:count] * scale

    shapes = (None, torch.export.Dim.DYNAMIC, None)
    model = netkiln.compile(torch.export.export(Head(), (normal(9), 4, 0.5), dynamic_shapes=shapes))
    assert_close(model.run({"x": normal(9).numpy(), "count": np.array(6)}).values(), normal(9)[:6] * 0.5)


def test_a_model_in_training_mode_is_refused():
    with pytest.raises(netkiln.Error, match=r"eval\(\)"):
        netkiln.load(torch.export.export(small_network().train(), (normal(2, 3, 5, 5),)))


def test_layers_stay_whole():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    program = exported(lambda x: layer(x).hardshrink(), (normal(2, 5, 8),), axes=[0, 1])
    assert {"attention", "layer_norm", "gelu"} <= {node.op.name for node in netkiln.load(program).nodes}


@pytest.mark.parametrize("zipped", [False, True])
def test_checkpoints_are_refused(tmp_path, zipped):
    torch.save(small_network(), path := tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(netkiln.Error, match="pickled checkpoint"):
        netkiln.load(path)


def test_torch_compile_follows_sizes_and_weights():
    network = small_network()
    compiled = torch.compile(network, backend="netkiln", options={"threads": 1})
    for batch in (2, 3, 4):
        x = normal(batch, 3, 5, 5)
        assert_close([compiled(x).numpy()], network(x))
        with torch.no_grad():
            network[-1].bias += batch == 3


def test_torch_compile_with_a_graph_break_and_a_mutated_input():
    def function(x, scale):
        x.mul_(scale)
        return (x.sin() if x.sum() > 0 else x.cos()), x.shape[0] * 2

    compiled = torch.compile(function, backend="netkiln", dynamic=True)
    for size, scale in ((3, 2.0), (4, -3.0)):
        ours, theirs = normal(size), normal(size)
        y, count = compiled(ours, scale)
        assert_close([y.numpy(), np.array(count), ours.numpy()], [function(theirs, scale), theirs])
