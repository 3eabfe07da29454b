"""The native allocator: first fit at the lowest address, over a sorted list of live blocks in the frame."""

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.values import ADDRESS, I64, Ptr, least, most, select
from netkiln.backends.cpu.runtime.program import ALIGNMENT, BLOCK_WORDS, Mode, Slot

_START, _END, _OWNERS = range(BLOCK_WORDS)
_DRY_ARENA = 1 << 61  # the address and the size of one that is only imagined


def emit_arena(module: Module) -> None:
    """Adds `arena_allocate(frame, bytes)`, which gives 0 if there is no room, and `arena_own(frame, address, ±1)`."""
    _emit_allocate(module.function("arena_allocate", I64, ADDRESS, I64))
    _emit_own(module.function("arena_own", None, ADDRESS, I64, I64))


def _emit_allocate(k: Function) -> None:
    frame = Ptr(k.parameters[0], I64)
    blocks, words = frame + frame[Slot.BLOCKS], frame[Slot.LIVE_BLOCKS] * BLOCK_WORDS
    dry = frame[Slot.MODE] == Mode.DRY
    base, room = (select(dry, _DRY_ARENA, frame[slot]) for slot in (Slot.ARENA, Slot.ARENA_BYTES))
    # Even an empty buffer takes space, since its address is its identity.
    size = k.int(least(most(k.parameters[1], 1), _DRY_ARENA)) + (ALIGNMENT - 1) & -ALIGNMENT
    start, place = k.var(base), k.var(0)
    with k.loop(0, words, BLOCK_WORDS) as at:
        k.leave(blocks[at + _START] - start.get() >= size)
        start.set(blocks[at + _END])
        place.set(at + BLOCK_WORDS)
    end = start.get() + size
    frame[Slot.PEAK] = most(frame[Slot.PEAK], end - base)
    with k.when(end - base > room):
        k.ret(0)
    with k.loop(1, words - place.get() + 1) as back:
        blocks[words + BLOCK_WORDS - back] = blocks[words - back]
    new = blocks + place.get()
    new[_START], new[_END], new[_OWNERS] = start.get(), end, 1
    frame[Slot.LIVE_BLOCKS] += 1
    k.ret(start.get())


def _emit_own(k: Function) -> None:
    frame, (address, change) = Ptr(k.parameters[0], I64), k.parameters[1:]
    blocks, words = frame + frame[Slot.BLOCKS], frame[Slot.LIVE_BLOCKS] * BLOCK_WORDS
    with k.loop(0, words, BLOCK_WORDS) as at, k.when(blocks[at + _START] == address):
        blocks[at + _OWNERS] += change
        with k.when(blocks[at + _OWNERS] == 0):
            with k.loop(at + BLOCK_WORDS, words) as word:
                blocks[word - BLOCK_WORDS] = blocks[word]
            frame[Slot.LIVE_BLOCKS] -= 1
        k.ret()
