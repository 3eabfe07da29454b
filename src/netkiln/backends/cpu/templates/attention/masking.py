"""Applies the masks to scores, and finds the keys that need no scores at all.

A key is *hidden* from a query if the masks add so low a number to its score that its weight is 0. That holds only
while the query has another key *in plain view*: where every key has the same finite fill, all get equal weights.
"""

from __future__ import annotations

import math

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.spans import Span
from netkiln.backends.cpu.llvm.values import (
    BIT,
    F32,
    I32,
    I64,
    Int,
    Truth,
    Val,
    by_register,
    joined,
    least,
    most,
    quotient,
    select,
)
from netkiln.backends.cpu.templates.attention.head import Head
from netkiln.backends.cpu.templates.attention.plan import Role
from netkiln.backends.cpu.templates.expressions import folded
from netkiln.plan.masks.limits import HIDING

_IN_PLAIN_VIEW = HIDING / 1000
_LARGEST_I32 = 2**31 - 1


class Masking:
    """For a vector of scores. A subclass says whether its lanes are queries or keys."""

    def __init__(self, head: Head, queries: Val, last_query: Int, lanes: int, keys_at_once: int) -> None:
        """`queries` has their numbers as int32."""
        self.head, self.k, self.p = head, head.k, head.p
        self.queries, self.last_query, self.lanes, self.keys_at_once = queries, last_query, lanes, keys_at_once
        self.first = self._of_queries("first") if "first" in self.p.roles else None
        self.stop = self._of_queries("stop") if "stop" in self.p.roles else None

    def _of_queries(self, role: Role) -> Val:
        """An operand that is the same for all keys."""
        raise NotImplementedError

    def _entries(self, role: Role, key: Val) -> Val:
        raise NotImplementedError

    def _key_numbers(self, key: Val) -> Val:
        raise NotImplementedError

    def _covers_every_query(self, is_true: Val) -> Val:
        """Whether each query has a lane that is true."""
        raise NotImplementedError

    def apply(self, score: Val, key: Val, is_within_limits: bool = False) -> Val:
        """The caller may know that the key `is_within_limits` for all the queries."""
        if cap := self.p.op.softcap:
            score = scalar.apply_map(ir.Tanh(), [ir.F32], [score / cap]) * cap
        return self._masked(score, key, is_within_limits)

    def _masked(self, score: Val, key: Val, is_within_limits: bool = False) -> Val:
        p, masked = self.p, score
        if "gate" in p.roles:
            masked = select(self._entries("gate", key) != 0, masked, 0.0)
        gated = masked
        if "mask" in p.roles:
            entries = self._entries("mask", key)
            masked = masked + entries if entries.ty.kind == "f" else select(entries != 0, masked, -math.inf)
        if is_within_limits:
            return masked

        def outside(role: Role) -> Val:
            return self._entries(role, key) if p.outside_replaces else gated + self._entries(role, key)

        numbers = self._key_numbers(key)
        if self.first is not None:
            masked = select(numbers.to(I32) < self.first, outside("before"), masked)
        if self.stop is not None:
            masked = select(numbers.to(I32) >= self.stop, outside("after"), masked)
        if p.causal_offset is not None:
            first_seeing = (numbers - self.head.e.dim(p.causal_offset)) * self.head.sharing
            first_seeing = self.k.int(most(least(first_seeing, _LARGEST_I32), 0)).to(I32)
            masked = select(self.queries >= first_seeing, masked, -math.inf)
        return masked

    @property
    def has_limits(self) -> bool:
        return self.first is not None or self.stop is not None or self.p.causal_offset is not None

    def is_within_limits(self, keys: Span) -> Truth:
        """Whether these keys are so for every query."""
        k, is_within = self.k, self.k.const(True, BIT)
        if self.first is not None:
            is_within &= ~(self.first > k.int(keys.start).to(I32)).any()
        if self.stop is not None:
            is_within &= ~(self.stop < k.int(keys.stop).to(I32)).any()
        return is_within & (k.int(keys.stop) <= self._causal_stop(self.queries.lane(0).to(I64)))

    def _causal_stop(self, query: Int) -> Int:
        """The end of the keys that the operator's own causal mask leaves to a query."""
        head, offset = self.head, self.p.causal_offset
        if offset is None:
            return head.key_count
        return most(least(quotient(query, head.sharing) + head.e.dim(offset) + 1, head.key_count), 0)

    def needed_keys(self) -> Span:
        """The keys outside this span have no weight for any of the queries."""
        k, whole = self.k, Span(0, self._causal_stop(self.last_query))
        if not {"mask", "first", "stop"} & set(self.p.roles):
            return whole
        start, stop = k.var(0), k.var(whole.stop)
        if self.p.outside_is_hidden and self.first is not None:
            start.set(folded(self.first, 1, lambda a, b: k.int(least(a, b))).to(I64))
        if self.p.outside_is_hidden and self.stop is not None:
            stop.set(least(folded(self.stop, 1, lambda a, b: k.int(most(a, b))).to(I64), whole.stop))

        # From the front, pass the hidden keys, and go on until each query has one in plain view.
        key, in_view = k.var(start.get()), k.var(k.const(False, BIT.times(self.lanes)))
        with k.forever():
            k.leave((key.get() >= stop.get()) | self._covers_every_query(in_view.get()))
            added, following = self._added(key.get()), key.get() + self.keys_at_once
            start.set(select((start.get() == key.get()) & _all(added <= HIDING), following, start.get()))
            in_view.set(in_view.get() | (added > _IN_PLAIN_VIEW))
            key.set(following)
        may_skip = self._covers_every_query(in_view.get())

        with k.when(may_skip), k.forever():  # from the back
            earlier = stop.get() - self.keys_at_once
            k.leave(earlier <= start.get())
            k.leave(~_all(self._added(earlier) <= HIDING))
            stop.set(earlier)
        return Span(select(may_skip, start.get(), 0), select(may_skip, stop.get(), whole.stop))

    def _added(self, key: Val) -> Val:
        """What the masks make of scores of 0."""
        return self._masked(self.k.const(0, F32.times(self.lanes)), key)


class LanesOfQueries(Masking):
    """Neighbouring queries and one key. Spare lanes repeat the last query."""

    def __init__(self, head: Head, first_query: Int, width: int) -> None:
        k, self.first_query = head.k, first_query
        last = least(first_query + width, head.query_count) - 1
        numbers = least(k.vector(range(width), I32) + k.int(first_query).to(I32), k.int(last).to(I32))
        super().__init__(head, k.int(numbers), last, width, keys_at_once=1)

    def _of_queries(self, role: Role) -> Val:
        return self._entries(role, self.k.int(0))

    def _entries(self, role: Role, key: Val) -> Val:
        k, lanes = self.k, self.k.target.lanes
        start, (key_stride, query_stride) = self.head.operand(role)
        row, known_stride = start + key * key_stride, self.p.views[self.p.roles.index(role)].strides[-1]
        if known_stride == 0:
            return row.load()
        if known_stride != 1:
            return by_register(lambda at: (row + at.to(I64) * query_stride).load(), lanes, self.queries)
        *whole, last = (self.first_query + at for at in range(0, self.lanes, lanes))
        live = k.first_lanes(self.head.query_count - last, lanes)
        remainder = select(live, (row + last).load(lanes, live), row[self.last_query])
        return joined([*((row + at).load(lanes) for at in whole), remainder])

    def _key_numbers(self, key: Val) -> Val:
        return key

    def _covers_every_query(self, is_true: Val) -> Val:
        return _all(is_true)


class LanesOfKeys(Masking):
    """One query and neighbouring keys. Lanes past the last key get -inf."""

    def __init__(self, head: Head, query: Int) -> None:
        lanes = head.k.target.lanes
        super().__init__(head, head.k.int(query).to(I32), query, lanes, keys_at_once=lanes)

    def _of_queries(self, role: Role) -> Val:
        start, (_, query_stride) = self.head.operand(role)
        return start[self.last_query * query_stride]

    def _entries(self, role: Role, key: Val) -> Val:
        start, (key_stride, query_stride) = self.head.operand(role)
        row, known_stride = start + self.last_query * query_stride, self.p.views[self.p.roles.index(role)].strides[-2]
        if known_stride == 0:
            return row.load()
        if known_stride == 1:
            return (row + key).load(self.lanes, self.k.first_lanes(self.head.key_count - key, self.lanes))
        return (row + least(self._key_numbers(key), self.head.key_count - 1) * key_stride).load()

    def _key_numbers(self, key: Val) -> Val:
        return self.k.vector(range(self.lanes), I64) + key

    def _masked(self, score: Val, key: Val, is_within_limits: bool = False) -> Val:
        is_real = self.k.first_lanes(self.head.key_count - key, self.lanes)
        return select(is_real, super()._masked(score, key, is_within_limits), -math.inf)

    def _covers_every_query(self, is_true: Val) -> Val:
        return is_true.any()


def _all(is_true: Val) -> Val:
    return ~(~is_true).any()
