"""Key/value caches in which each item of a batch has a length of its own."""

from netkiln import ir
from netkiln.ir import Dim, Op, Value, dims


class UpdateCache(Op):
    """Each item's first `starts` rows of the past, then `added` rows of `new`, then zeros.

    `past` and `new` are [batch, heads, rows, size]. The result has `total` rows, or the past's if those are more.
    """

    added: Dim
    total: Dim

    def expand(self, new: Value, starts: Value, past: Value | None = None) -> Value:
        batch, heads, count, size = new.shape
        length = dims.maximum(self.total, 0 if past is None else past.shape[2])
        places = ir.iota(length) - starts.reshape(batch, 1, 1)
        rows = ir.iota(batch * heads).reshape(batch, heads, 1) * count + ir.minimum(ir.maximum(places, 0), count - 1)
        places = places.unsqueeze(3)
        fresh = ir.where(places < self.added, ir.take(new.reshape(batch * heads * count, size), rows), 0)
        return ir.where(places < 0, 0 if past is None else ir.pad(past, [(0, length - past.shape[2]), (0, 0)]), fresh)
