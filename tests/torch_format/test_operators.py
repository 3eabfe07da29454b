"""Each function is exported as it stands and in core ATen operators, then run at another batch size."""

import math

import pytest

import netkiln
from netkiln.formats.torch.reader import functional
from netkiln.formats.torch.table import ROWS, VIEWS

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn

from support.pytorch import assert_close, exported, normal, run  # noqa: E402

INDEX = torch.tensor([[3, 0, 1], [2, 2, -1]])
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan])
W, B = normal(6, 4, 3, 3), normal(6)


def layers(*modules):
    """The modules, with weights that are not their neutral defaults, as one module that gives each one's result."""

    class Each(nn.ModuleList):
        def forward(self, x):
            return [module(x) for module in self]

    each = Each(modules).eval()
    for tensor in each.state_dict().values():
        tensor.copy_(normal(*tensor.shape).abs() * 0.3)
    return each


def whole(x):
    return (x * 4).long()


def mutating(x):
    y = x.clone()
    view = y[:, 1]
    view.mul_(2)
    y[:, 2, 1:3] = 7
    y[..., ::2] += 1
    y[y > 2] = 0
    y[:, INDEX[0], :, INDEX[0]] = x[0, 0, :, 0]
    return y, view


def data_dependent(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.arange(count), x[x > 0], x.nonzero(), x * x.max().item()


def control_flow(x):
    with torch.no_grad():
        y = torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a.cos(), (x,))
    return torch.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, z * x), (torch.tensor(0), y))


UNARY = "abs neg exp expm1 sin cos tan atan tanh erf sinh cosh asinh sigmoid relu floor ceil round trunc sign square"
POSITIVE = "log log1p log2 log10 sqrt rsqrt reciprocal asin acos atanh"
ACTIVATIONS = "gelu silu mish hardswish hardsigmoid relu6 selu elu celu softplus leaky_relu hardtanh logsigmoid glu"

# Functions of an image batch [batch, 4, 7, 6].
CASES = {
    "unary": lambda x: [getattr(torch, name)(x * 2) for name in UNARY.split()],
    "positive": lambda x: [getattr(torch, name)(x.sigmoid()) for name in POSITIVE.split()],
    "activations": lambda x: [getattr(F, name)(x * 3) for name in ACTIVATIONS.split()],
    "settings": lambda x: (
        F.gelu(x, approximate="tanh"),
        F.softplus(x, 2, 1),
        F.prelu(x, B[:4]),
        x.clamp(min=0.1),
        x.clamp(B, B + 1),
    ),
    "arithmetic": lambda x: (
        x.add(B, alpha=2),
        1 - x,
        2**x,
        x**3,
        x % -0.7,
        x.fmod(B),
        x // 0.3,
        x.div(B, rounding_mode="trunc"),
    ),
    "integers": lambda x: (
        whole(x) // -3,
        whole(x) % 3,
        whole(x) / 2,
        whole(x) * 0.5,
        whole(x) & 6,
        ~whole(x),
        whole(x).byte() + 200,
    ),
    "logic": lambda x: (
        whole(x) > 0.5,
        x != B,
        (x > 0) + (x < 1),
        x.logical_xor(whole(x)),
        x.where(x > 0, 1),
        x.masked_fill(x < 0, -math.inf),
    ),
    "special": lambda x: (
        SPECIAL.atan2(SPECIAL[:, None]),
        x.atan2(B),
        SPECIAL.isinf(),
        SPECIAL.isnan(),
        SPECIAL.sign(),
        SPECIAL.nan_to_num(),
    ),
    "types": lambda x: (
        x.half() * 1e-5,
        x.double(),
        x.to(torch.int8),
        x.bool(),
        x.view(torch.int32),
        x.bfloat16().float(),
    ),
    "views": lambda x: (
        x.flatten(1),
        x.unflatten(3, (2, -1)),
        x.mT,
        x[:, -1, 1::2, None],
        x[:, :1].squeeze(1),
        x[:, :1].expand(2, -1, 3, -1, -1),
    ),
    "pieces": lambda x: (
        x.chunk(3, 2),
        x.split(4, -1),
        x.split([1, 3], 1),
        x.unbind(1),
        x.narrow(2, 1, 3),
        x.diagonal(-1, 3, 1),
        x.unfold(2, 3, 2),
    ),
    "copies": lambda x: (
        torch.cat([x, whole(x)]),
        torch.stack([x, -x], -1),
        x.repeat(2, 1, 1, 1, 2),
        x.flip(0, 2),
        x.roll((1, -2), (0, 3)),
        x.roll(5),
        x.triu(1),
        x.tril(-2),
        x.repeat_interleave(2, 1),
    ),
    "pads": lambda x: [F.pad(x, (2, -1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "strided": lambda x: ((x + 1).as_strided((2, 3), (5, 2), 1), (x.mT + 1).as_strided((2, 3), (5, 2))),
    "factories": lambda x: (
        torch.arange(x.shape[0]),
        torch.arange(1, 2, 0.3),
        x.new_ones(x.shape[0] * 2),
        torch.full_like(x, 3, dtype=torch.int32),
        torch.eye(3),
        torch.linspace(0, 1, 5),
    ),
    "sizes": lambda x: (
        x / x.shape[0] ** 0.5,
        x[: (x.shape[0] + 1) // 2],
        x * (x.numel() % 5),
        x.new_zeros(math.ceil(x.shape[0] / 3) + 2),
    ),
    "indexing": lambda x: (
        x[:, INDEX],
        x[:, INDEX, INDEX[0]],
        x[:, INDEX, :, INDEX],
        x.index_select(2, INDEX[0]),
        x.gather(1, whole(x).abs() % 4),
        F.embedding(whole(x).abs() % 6, W.flatten(1)),
    ),
    "scatters": lambda x: (
        x.scatter(1, INDEX[:1, :, None, None], x),
        x.scatter(3, whole(x).abs() % 6, 2.0),
        x.scatter_add(2, whole(x).abs() % 7, x),
        x.masked_scatter(x > 0, -x),
    ),
    "reducing scatters": lambda x: [
        x.scatter_reduce(2, whole(x).abs() % 7, x, how, include_self=own)
        for how in ("mean", "amax", "prod")
        for own in (False, True)
    ],
    "bags": lambda x: [
        F.embedding_bag(torch.tensor([1, 2, 0, 3, 3]), x[0, 0], torch.tensor([0, 2, 2]), mode=mode, padding_idx=0)
        for mode in ("sum", "mean", "max")
    ],
    "reductions": lambda x: (
        x.sum(),
        (x > 0).sum((1, 2)),
        x.mean(-1, True),
        x.prod(1),
        x.amax((0, 2)),
        x.min(),
        x.max(2),
        x.argmin(),
        x.argmax(1, True),
        (x > 2).any(1),
        (x > -2).all(),
    ),
    "statistics": lambda x: (
        x.var(),
        x.var(1, False),
        x.std((2, 3)),
        x.norm(dim=1),
        x.norm(3, -1),
        F.normalize(x),
        x.logsumexp(2),
        x.softmax(1),
        x.log_softmax(-1),
        x.cumsum(2),
    ),
    "sorting": lambda x: (x.sort(2, True), x.topk(2), x.argsort(1), torch.cdist(x, x[:, :, :3], 1.5), F.pdist(x[0, 0])),
    "products": lambda x: (
        F.linear(x, W.view(-1, 6), W.flatten()[:36]),
        x @ x.mT,
        x @ B,
        torch.baddbmm(x[:, 0, :, :1], x[:, 0], x[:, 1].mT, beta=2, alpha=3),
        torch.einsum("bchw,bdhw->bcd", x, x),
    ),
    "convolutions": lambda x: (
        F.conv2d(x, W, B, (2, 1), 1, (1, 2)),
        F.conv2d(x, W[:, :2, :2], None, padding="same", groups=2),
        F.conv2d(x[0], W),
        F.conv1d(x[..., 0], W[..., 0]),
        F.conv_transpose2d(x, W[:4], None, 2, 1, 1, 2),
    ),
    "pools": lambda x: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
        F.max_pool1d(x[..., 0], 2),
        F.avg_pool2d(x, 3, 2, 1, True),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool3d(x, 2, divisor_override=3),
    ),
    "adaptive pools": lambda x: (
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (3, 8)),
        F.adaptive_avg_pool1d(x[..., 0], 4),
        F.adaptive_max_pool2d(x, (3, 4), True),
    ),
    "resizing": lambda x: [
        F.interpolate(x, mode=mode, **size)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for size in ({"scale_factor": 2}, {"scale_factor": 1.3}, {"size": (4, 9)})
    ],
    "resizing to the same size": lambda x: (
        F.interpolate(x, scale_factor=(1.1, 2.0), mode="bilinear"),
        F.interpolate(x, scale_factor=1.1, mode="bicubic"),
        F.interpolate(x, scale_factor=(1.1, 1.5), mode="bicubic", antialias=True),
    ),
    "edges": lambda x: (
        SPECIAL // SPECIAL[:, None],
        (x > 0).sign(),
        (x > 0).add(x < 1, alpha=False),
        x[:, :0].chunk(2, 1),
    ),
    "complex casts": lambda x: (
        torch.complex(x, -x).float().abs(),
        torch.complex(x.relu(), (-x - 1).relu()).bool(),
        torch.view_as_real(torch.complex(x, x).cdouble() * 1e30 * 1e30),
        torch.view_as_real((torch.complex(B, B) + x)[:, 1]),
    ),
    "smooth resizing": lambda x: (
        F.interpolate(x, 11, mode="bilinear", align_corners=True),
        *(F.interpolate(x, (3, 8), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
    ),
    "sampling": lambda x: (
        F.grid_sample(x, x[..., :2], "bicubic", "border", False),
        F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], x.shape, True), "bilinear", "reflection", True),
    ),
    "blocks": lambda x: (
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x[:, :, 1:], 2),
        F.fold(F.unfold(x, 3, 1, 1, 2), (7, 6), 3, 1, 1, 2),
    ),
    "norms": layers(
        nn.LayerNorm((7, 6)),
        nn.RMSNorm(6),
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        nn.InstanceNorm2d(4, affine=True),
        nn.LocalResponseNorm(3),
        nn.Dropout(),
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x[:, :2, :5], x[:, 2:, 2:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(x, x[:, :, :6], x[:, :, 1:], x[:, :1] > 0.8, scale=0.3),
        F.scaled_dot_product_attention(x[:, 0], x[:, 1, :6], x[:, 2, :6], x[0, 0]),
        F.scaled_dot_product_attention(x[None], x[:1, :1, :6], x[:, :, 1:], x[0, 0]),
    ),
    "fourier": lambda x: (
        torch.fft.rfft2(x).abs(),
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 2, 5),
        torch.fft.ifft(torch.complex(x, -x), dim=1).imag,
        torch.stft(x.flatten(1), 16, 5, window=torch.hann_window(16), return_complex=True).abs(),
    ),
    "rarer maps": lambda x: (
        x.exp2(),
        x.erfc(),
        x.round(decimals=1),
        x.hypot(B),
        x.copysign(B),
        SPECIAL[:6].signbit(),
        SPECIAL.fmax(SPECIAL[:, None]),
        x.fmin(B),
        whole(x) << 2,
        whole(x) >> 1,
    ),
    "ranks": lambda x: (
        x.kthvalue(2, 1),
        torch.bucketize(whole(x), torch.tensor([-2, 0, 3]), right=True),
        torch.searchsorted(x.sort()[0], x),
        whole(x).cummax(2),
        x.cummin(-1),
        x.logcumsumexp(1),
        torch.var_mean(x, 1),
    ),
    "counting": lambda x: (
        x.masked_select(B > 0),
        whole(x).abs().flatten().bincount(),
        whole(x).unique(return_inverse=True, return_counts=True),
        x.repeat_interleave(torch.tensor([2, 0, 1, 3]), 1),
        x.diagonal_scatter(x[..., 0, :], -1, 2, 3),
    ),
    "windows": lambda x: (x * torch.hamming_window(6), torch.blackman_window(7, False), torch.hann_window(1)),
    "mutation": mutating,
    "data-dependent sizes": data_dependent,
    "control flow": control_flow,
}


def check(function, shape, core):
    program = exported(function, (normal(3, *shape),), axes=[0])
    model, x = netkiln.compile(program.run_decompositions() if core else program), normal(5, *shape)
    assert_close(run(model, x).values(), function(x))


@pytest.mark.parametrize("core", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_operators(name, core):
    check(CASES[name], (4, 7, 6), core)


def test_recurrent_layers():
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    modules = nn.LSTM(4, 3, **options), nn.GRU(4, 3, **options), nn.RNN(4, 3, 1, "relu", False, True)
    check(layers(*modules), (6, 4), core=False)


def test_random_operators_by_their_moments():
    def function(x):
        return (
            torch.rand_like(x),
            torch.randn(x.shape),
            torch.randint(2, 5, x.shape),
            F.dropout(x + 1, 0.2),
            x.clone().normal_(3, 2),
            torch.randperm(len(x)) / len(x),
        )

    torch.manual_seed(0)
    x = torch.zeros(40_000)
    outputs = run(netkiln.compile(exported(function, (x,), axes=[0])), x)
    for got, expected in zip(outputs.values(), function(x), strict=True):
        assert [got.mean(), got.std()] == pytest.approx([expected.numpy().mean(), expected.numpy().std()], abs=0.06)


def aten_operators():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = (target := name.removeprefix("aten::")).partition(".")
            yield target, getattr(getattr(torch.ops.aten, packet), overload or "default")


def test_every_core_operator_of_inference_has_a_row():
    core = [target for target, op in aten_operators() if torch.Tag.core in op.tags]
    assert len(core) > 150
    # An export spells an `out` argument as a mutation of the plain operator's result.
    targets = (functional(target.removesuffix(".out")) for target in core if "backward" not in target)
    assert [target for target in targets if target not in ROWS] == []


def test_every_row_is_an_operator_and_declares_its_aliasing():
    known = dict(aten_operators())
    for target in ROWS:
        if target in known:
            aliases = any(result.alias_info for result in known[target]._schema.returns)
            assert target in VIEWS or not aliases, target
        else:
            assert target.partition(".")[0] in ("_operator", "torch", "math", "higher_order"), target
