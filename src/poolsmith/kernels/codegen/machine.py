"""The processor that code is made for, and LLVM's back end for it."""

from typing import Any, NamedTuple

from llvmlite import binding, ir


class Caches(NamedTuple):
    """The bytes of data that each level holds; by default, those of a recent desktop core."""

    first: int = 48 << 10
    second: int = 1 << 20
    last: int = 32 << 20

    def prefetch_distance(self, input_bytes: int) -> int:
        """How far ahead to ask for an input of this size; 0 leaves that to the processor."""
        # Prefetched lines crowd a small first level, which pays only for data in main memory.
        unaided = self.second if self.first > 32 << 10 else max(self.last // 4, self.second)
        return 1 << (self.first // 12).bit_length() - 1 if input_bytes > unaided else 0


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bits: int
    aligned: bool = False
    """Whether every array is aligned to its elements, as C promises and NumPy does not."""
    caches: Caches = Caches()

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def registers(self) -> int:
        """Vector registers."""
        return 16 if self.is_x86 and not self.has("avx512bw") else 32

    @property
    def masks_stores(self) -> bool:
        # AVX2 has masked stores too, but AMD's are very slow.
        return self.has("avx512bw") or self.has("v")

    @property
    def has_split_vectors(self) -> bool:
        """Whether a vector is two halves, between which lanes move slowly."""
        return self.is_x86 and self.vector_bits == 256

    @property
    def has_half_maximum(self) -> bool:
        """Whether one instruction takes the maximum of float16 lanes, and propagates NaN."""
        return self.is_arm and self.has("fullfp16")

    def masks_loads(self, bits: int) -> bool:
        return self.masks_stores or (self.has("avx2") and bits >= 32)

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    def back_end(self, **options: Any) -> binding.TargetMachine:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, **options)

    def parse(self, module: ir.Module) -> binding.ModuleRef:
        module.triple = self.triple
        # A context of its own lets a kernel's constants and types be freed with it.
        parsed = binding.parse_assembly(str(module), binding.create_context())
        parsed.verify()
        return parsed


def native_bits(features: str) -> int:
    if "+avx512bw" in features:
        return 512
    return 256 if "+avx2" in features or "+zvl256b" in features else 128
