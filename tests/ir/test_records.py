"""Operators behave as frozen dataclasses do."""

import dataclasses
import inspect
import pickle

import pytest

from netkiln import ir


def test_an_operator_compares_hashes_and_prints_by_its_fields():
    assert ir.Slice(1, 2) == ir.Slice(axis=1, start=2, step=1) == pickle.loads(pickle.dumps(ir.Slice(1, 2)))
    assert len({ir.Slice(1, 2), ir.Slice(1, 2), ir.Slice(1, 3), ir.Add(), ir.Add(), ir.Mul()}) == 4
    assert repr(ir.Slice(1, 2)) == "Slice(axis=1, start=2, stop=None, step=1)"
    assert dataclasses.replace(ir.Slice(1, 2), step=3) == ir.Slice(1, 2, None, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        ir.Slice(1).axis = 0
    with pytest.raises(TypeError, match=r"Slice.__init__\(\) missing 1 required positional argument: 'axis'"):
        ir.Slice()


@pytest.mark.parametrize("module", ["netkiln.example", "example"])
def test_fields_are_inherited_and_keep_their_settings(module):
    class Base(ir.Op, abstract=True):
        __module__ = module
        size: int

        def __post_init__(self):
            if self.size < 0:
                raise ValueError

    class Derived(Base, abstract=True):
        __module__ = module
        tags: tuple[str, ...] = dataclasses.field(default_factory=tuple, compare=False)
        gain: float = dataclasses.field(default=2.0, kw_only=True)

    assert str(inspect.signature(Derived)).startswith("(size: int, tags: tuple[str, ...] = <factory>, *, gain")
    assert Derived(1).attributes() == {"size": 1, "tags": (), "gain": 2.0}
    assert Derived(1) == Derived(1, ("a",)) != Derived(1, gain=3.0) != Base(1)
    with pytest.raises(ValueError):
        Derived(-1)
