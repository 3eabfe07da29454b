"""Code for the attention template, which takes one of two forms by the number of queries."""

from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import least, parts
from netkiln.backends.cpu.templates.attention.few import FewQueries
from netkiln.backends.cpu.templates.attention.many import ManyQueries
from netkiln.backends.cpu.templates.attention.plan import TiledAttention
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.plan.template import Scheduled


def emit_attention(e: Evaluator, kernel: Scheduled, p: TiledAttention) -> None:
    k, lanes, count = e.k, e.k.target.lanes, p.sharing * p.queries
    widths = [min(count, p.width), count % p.width or p.width] if isinstance(count, int) else range(1, p.width + 1)
    begin, end = e.rows
    overflows_l2 = k.int(e.dim(p.keys)) * (4 * (p.head_size + p.value_size)) > k.target.l2_bytes // 2
    with flushing_denormals(k), k.loop(begin, end) as unit:
        batch, head, block = digits(unit, [0, e.dim(p.key_heads), e.dim(p.blocks)])
        for is_few in k.either(count <= p.few if isinstance(count, int) else p.few > 0 and e.dim(count) <= p.few):
            if is_few:
                FewQueries(e, p, batch, head).run()
                continue
            needed = parts(least(e.dim(count) - block * p.width, p.width), lanes)
            is_cold = overflows_l2 | (unit == begin) | (k.int(block) == 0)
            for vectors in k.switch(k.int(needed), sorted({-(-width // lanes) for width in widths})):
                ManyQueries(e, p, batch, head, block * p.width, vectors).run(is_cold)
