"""Code for the attention templates, which take one of two forms by the number of queries."""

from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.spans import Span, digits
from netkiln.backends.cpu.llvm.values import Int, least, most, select
from netkiln.backends.cpu.templates.attention.few import FewQueries, join_partials, needed_keys
from netkiln.backends.cpu.templates.attention.head import Head, Matrix
from netkiln.backends.cpu.templates.attention.many import Bundle
from netkiln.backends.cpu.templates.attention.plan import KEY_CHUNK, PartialAttention, TiledAttention
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.plan.template import Scheduled


def emit_partial_attention(e: Evaluator, kernel: Scheduled, p: PartialAttention) -> None:
    k, (begin, end) = e.k, e.rows
    radices = [0, e.dim(p.chunks), e.dim(p.key_heads)]
    masks_differ_by_head = any(view.strides[1] != 0 for view in p.views[3:])
    needed_start, needed_stop = k.var(0), k.var(0)
    with flushing_denormals(k), k.loop(begin, end) as row:
        batch, chunk, number = digits(row, radices)
        head = Head(e, p, batch, number)
        with k.when(masks_differ_by_head or (row == begin) | (k.int(chunk + number) == 0)):
            needed = needed_keys(head)
            needed_start.set(needed.start)
            needed_stop.set(needed.stop)
        keys = Span(most(chunk * KEY_CHUNK, needed_start.get()), least((chunk + 1) * KEY_CHUNK, needed_stop.get()))

        next_batch, next_chunk, next_number = digits(row + 1, radices)
        next_keys = Head(e, p, next_batch, next_number).keys().from_row(next_chunk * KEY_CHUNK)
        few = FewQueries(head)
        with k.when(k.int(keys.size) > 0) as otherwise:
            with k.loop(0, head.query_count, few.group_size) as first:
                few.attend(first, keys, Matrix(head.partial(chunk, first), p.partial_size), next_keys)
            otherwise()
            with k.loop(head.query_count) as query:
                few.skip(head.partial(chunk, query))


def emit_attention(e: Evaluator, kernel: Scheduled, p: TiledAttention) -> None:
    k, (begin, end), bundles = e.k, e.rows, e.dim(p.bundles)
    with flushing_denormals(k), k.loop(begin, end) as row:
        batch, number, turn = digits(row, [0, e.dim(p.key_heads), bundles])
        head = Head(e, p, batch, number)
        for is_few in k.either(e.dim(p.is_few) == 1):
            if not is_few:
                Bundle(head, p, _bundle_at(e, turn, bundles)).run()
            elif p.has_partials:
                _join_all(head, p)
            else:
                _attend_to_one_chunk(head, p)


def _bundle_at(e: Evaluator, turn: Int, bundles: Int) -> Int:
    """Bundles are taken from both ends in turn. Under a causal mask, equal shares of the turns then cost alike."""
    pair = e.k.int(turn) >> 1
    return select(e.k.int(turn) & 1 == 0, bundles - 1 - pair, pair)


def _join_all(head: Head, p: TiledAttention) -> None:
    chunk_stride = head.e.dim(p.key_heads * p.queries * p.partial_size)
    with head.k.loop(head.query_count) as query:
        join_partials(head, p, query, Matrix(head.partial(0, query), chunk_stride), head.e.dim(p.chunks))


def _attend_to_one_chunk(head: Head, p: TiledAttention) -> None:
    k, few = head.k, FewQueries(head)
    with k.loop(0, head.query_count, few.group_size) as first:
        few.attend(first, Span(0, head.key_count), few.spare_partials)
        with k.loop(first, least(first + few.group_size, head.query_count)) as query:
            join_partials(head, p, query, Matrix(few.spare_partials.row(query - first), 0), 1)
