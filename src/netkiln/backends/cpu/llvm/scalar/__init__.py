"""Every Map, for every element type, on values of any number of lanes. docs/numerics.md states the results.

The code needs no library and never traps, and a lane's result does not depend on the lanes beside it.
"""

from netkiln.backends.cpu.llvm.scalar.exponential import exp, exp_nonpositive
from netkiln.backends.cpu.llvm.scalar.maps import apply_map
from netkiln.backends.cpu.llvm.scalar.storage import decode, encode, register_type, storage_type

__all__ = ["apply_map", "decode", "encode", "exp", "exp_nonpositive", "register_type", "storage_type"]
