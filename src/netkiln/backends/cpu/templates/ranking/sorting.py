"""A stable sort of integer keys, each with its place in the input, and the way from elements to keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.values import I32, I64, U32, Int, Ptr, Ty, Val, select
from netkiln.backends.cpu.templates.ranking.plan import key_bytes

_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS
_RANKED_PER_LANE = 12
"""Counting each key's rank takes quadratic time, but no branches: it beats the radix sort up to this many vectors."""


def key_type(dtype: ir.DType) -> Ty:
    return Ty("i", 8 * key_bytes(dtype))


def greatest(key: Ty) -> int:
    return (1 << key.bits - 1) - 1


def keys_of(stored: Val, dtype: ir.DType, descending: bool) -> Val:
    """Integers that ascend in the order wanted. As for Sort, the two zeros are equal and NaN is the greatest."""
    x, key = scalar.decode(stored, dtype), key_type(dtype)
    if x.ty.kind == "f":
        bits = x.bits_as(key)
        magnitude = bits & greatest(key)
        keys = select(x != x, greatest(key), select(bits < 0, -magnitude, magnitude))
    else:
        keys = x.to(key) ^ (greatest(key) + 1) if x.ty[:2] == ("u", key.bits) else x.to(key)
    return ~keys if descending else keys


def vectors_of(k: Function, length: Int, lanes: int) -> Iterator[tuple[Val, Val | None]]:
    """Yields the position and the mask for each copy of a loop's body: whole vectors, then the remainder."""
    whole = length & -lanes
    with k.loop(0, whole, lanes) as at:
        yield at, None
    if not isinstance(length, int) or length % lanes:
        with k.when(whole < length):
            yield k.int(whole), k.first_lanes(length - whole, lanes)


@contextmanager
def each_true_lane(k: Function, mask: Val) -> Iterator[Val]:
    """A loop over the lanes that are true, of at most 32."""
    remaining = k.var(mask.bits_as(Ty("u", mask.ty.lanes)).to(U32))
    with k.forever():
        bits = remaining.get()
        k.leave(bits == 0)
        yield k.call("llvm.cttz.i32", U32, bits, k.const(True, Ty("u", 1))).to(I64)
        remaining.set(bits & bits - 1)


class Pairs(NamedTuple):
    """Keys and their places, and as many again to sort them through. Each array has a vector's worth to spare."""

    keys: Ptr
    spare_keys: Ptr
    places: Ptr
    spare_places: Ptr

    @staticmethod
    def within(memory: Ptr, key: Ty, room: Int) -> Pairs:
        keys = memory.of(key)
        places = (keys + 2 * room).of(I32)
        return Pairs(keys, keys + room, places, places + room)

    def append(self, held: Variable, keys: Val, first_place: Val, chosen: Val) -> None:
        """Add the chosen lanes of a vector of keys to the `held` pairs."""
        k = keys.k
        with k.when(chosen.any()):
            vector = k.stack(self.keys.element, keys.ty.lanes)
            vector.store(keys)
            with each_true_lane(k, chosen) as lane:
                self.keys[held.get()] = vector[lane]
                self.places[held.get()] = (first_place + lane).to(I32)
                held.set(held.get() + 1)

    def sort(self, count: Int) -> None:
        """Sort the first pairs by their keys. Those with equal keys keep their order."""
        _sort(self.keys.address.k, (), self, count)

    def copy_back(self, count: Val) -> None:
        k = count.k
        with k.loop(0, count, k.target.lanes) as at:
            (self.keys + at).store((self.spare_keys + at).load(k.target.lanes))
            (self.places + at).store((self.spare_places + at).load(k.target.lanes))


@subroutine
def _sort(k: Function, _: tuple[()], pairs: Pairs, count: Int) -> None:
    with k.when(count <= _RANKED_PER_LANE * k.target.lanes) as otherwise:
        _sort_by_ranks(k, pairs, k.int(count))
        otherwise()
        _sort_by_digits(k, pairs, k.int(count))


def _sort_by_ranks(k: Function, pairs: Pairs, count: Val) -> None:
    """A key's rank is the number of keys that are less, or that are equal and come earlier."""
    lanes = k.target.lanes
    ranks = k.stack(I32, _RANKED_PER_LANE * lanes)
    with k.loop(0, count, lanes) as first:
        own, rank = (pairs.keys + first).load(lanes), k.var(k.const(0, I32.times(lanes)))
        with k.loop(first) as other:
            rank.set(rank.get() + (pairs.keys[other] <= own).to(I32))
        with k.loop(first, select(first + lanes < count, first + lanes, count)) as other:
            is_earlier = (other - first).to(I32) < k.vector(range(lanes), I32)
            key = pairs.keys[other]
            rank.set(rank.get() + ((key < own) | ((key == own) & is_earlier)).to(I32))
        with k.loop(first + lanes, count) as other:
            rank.set(rank.get() + (pairs.keys[other] < own).to(I32))
        (ranks + first).store(rank.get())
    with k.loop(count) as at:
        destination = ranks[at].to(I64)
        pairs.spare_keys[destination], pairs.spare_places[destination] = pairs.keys[at], pairs.places[at]
    pairs.copy_back(count)


def _sort_by_digits(k: Function, pairs: Pairs, count: Val) -> None:
    """A radix sort, from the lowest digit up."""
    key, lanes = pairs.keys.element, k.target.lanes
    digits = key.bits // _DIGIT_BITS
    counts = k.stack(I32, digits * _BUCKETS)

    def bucket(of: Val, digit: Int) -> Ptr:
        unsigned = (of ^ (greatest(key) + 1)).to(Ty("u", key.bits))
        shifted = unsigned >> (k.int(digit) * _DIGIT_BITS).to(unsigned.ty)
        return counts + ((shifted & _BUCKETS - 1).to(I64) + digit * _BUCKETS)

    with k.loop(0, digits * _BUCKETS, lanes) as at:
        (counts + at).store(k.const(0, I32.times(lanes)))
    with k.loop(count) as at:
        counted = pairs.keys[at]
        for position in range(digits):
            bucket(counted, position)[0] += 1

    is_in_spares = k.var(k.const(False, Ty("u", 1)))
    # A digit that all keys share needs no pass, as with the high digits of small integers.
    with k.loop(digits) as digit, k.when(bucket(pairs.keys[0], digit)[0].to(I64) != count):
        starts, total = counts + digit * _BUCKETS, k.var(k.const(0, I32))
        with k.loop(_BUCKETS) as at:
            size = starts[at]
            starts[at] = total.get()
            total.set(total.get() + size)
        keys, new_keys = _swapped_if(is_in_spares.get(), pairs.keys, pairs.spare_keys)
        places, new_places = _swapped_if(is_in_spares.get(), pairs.places, pairs.spare_places)
        with k.loop(count) as at:
            moved = keys[at]
            cursor = bucket(moved, digit)
            destination = cursor[0]
            cursor[0] = destination + 1
            new_keys[destination.to(I64)], new_places[destination.to(I64)] = moved, places[at]
        is_in_spares.set(~is_in_spares.get())
    with k.when(is_in_spares.get()):
        pairs.copy_back(count)


def _swapped_if(condition: Val, a: Ptr, b: Ptr) -> tuple[Ptr, Ptr]:
    first, second = select(condition, b.address, a.address), select(condition, a.address, b.address)
    return Ptr(first, a.element), Ptr(second, a.element)
