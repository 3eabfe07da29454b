"""Draws networks of 10 to 80 layers, with tensors large enough to cross the kernels' blocks."""

from netkiln.backends.cpu.target import FAMILIES
from random_graphs.cases import Case
from random_graphs.networks import heads, images, sequences
from random_graphs.networks.network import Network

_LAYERS = [10] * 8 + [12, 12, 14, 14, 16, 18, 20, 24, 30, 40, 60, 80]
"""Most are short: a layer costs the same to compile in any network, and each network brings new settings."""
_THREADS = [2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 12, 16, 31, 64]
_CACHE_BYTES = [1 << 10, 4 << 10, 12 << 10, 48 << 10, 128 << 10, 160 << 10, 512 << 10, 1280 << 10, 4 << 20]


def draw_network(seed):
    n = Network(seed)
    blocks = n.choice([images.BLOCKS, images.BLOCKS, images.BLOCKS | sequences.BLOCKS, sequences.BLOCKS])
    with n.builder:
        x = images.first_layer(n, is_small=blocks is sequences.BLOCKS)
        wanted = n.choice(_LAYERS)
        while n.layers < wanted:
            x = _stage(n, n.choices(list(blocks), list(blocks.values()))[0], x, wanted)
            if n.chance(0.1):
                n.choice(heads.HEADS)(n, x)
        n.show(x)
        graph = n.builder.finish(n.outputs)
    keeps_batch = isinstance(x.shape[0], int)
    return Case(
        graph,
        n.draw_inputs(graph),
        target=list(FAMILIES)[seed % len(FAMILIES)],
        threads=n.choice(_THREADS),
        guard=n.choice(["end", "end", "end", "start"]),
        divides_finely=n.chance(0.4),
        cache_bytes=n.choice(_CACHE_BYTES),
        precision="bf16" if n.form == "bf16 products" else "fp32",
        state=n.state if keeps_batch and n.chance(0.7) else {},
        form=n.form,
        layers=n.layers,
    )


def _stage(n, block, x, wanted):
    """A block, perhaps repeated with other weights. Equal layers share their kernels, so repeats cost little."""
    repeats, choices = n.choice([1, 1, 2] if wanted < 20 else [1, 2, 3, 5]), n.getstate()
    for _ in range(repeats):
        n.setstate(choices)
        x = block(n, x) if n.layers < wanted else x
    return x
