"""A CPU, described by data."""

from dataclasses import dataclass, replace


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
    def has_fast_bf16(self) -> bool:
        """Whether its bfloat16 dot product beats float32. AMD's runs at twice the rate, and Intel's at half."""
        return "avx512bf16" in self.features and self.cpu.startswith("znver")

    @property
    def widens_halves(self) -> bool:
        """Whether one instruction turns a vector of float16 into float32."""
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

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
