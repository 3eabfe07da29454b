"""A CPU, described by data."""

from dataclasses import dataclass, replace

_SLOW_MATRICES = ("apple-m2", "apple-m3")
"""These are reported to issue Arm's matrix and bfloat16 instructions so slowly that the plain ones do as well."""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    """LLVM's names for the extensions that code may use."""
    lanes: int = 4
    """How many float32 a vector holds. LLVM splits vectors that are wider than the CPU's."""
    registers: int = 16
    has_masks: bool = False
    """Whether masked loads and stores of any element cost about as much as plain ones."""
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20

    @property
    def is_arm64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fast_bf16(self) -> bool:
        """Whether its bfloat16 dot product beats float32. AMD's runs at twice the rate, and Intel's at half."""
        if "bf16" in self.features:
            return self.cpu not in _SLOW_MATRICES
        return "avx512bf16" in self.features and self.cpu.startswith("znver")

    @property
    def has_fast_i8mm(self) -> bool:
        """Whether it has Arm's matrix product of bytes, and that beats its dot product."""
        return "i8mm" in self.features and self.cpu not in _SLOW_MATRICES

    @property
    def widens_halves(self) -> bool:
        """Whether one instruction turns a vector of float16 into float32."""
        return "f16c" in self.features or self.is_arm64

    def shaped_like(self, family: str) -> "Target":
        """The same CPU with the vectors and tiles of one of `FAMILIES`."""
        lanes, registers, has_masks = FAMILIES[family]
        return replace(self, lanes=lanes, registers=registers, has_masks=has_masks)


FAMILIES = {
    "avx512": (16, 32, True),
    "avx2": (8, 16, False),
    "neon": (4, 32, False),
    "portable": (4, 16, False),
}
