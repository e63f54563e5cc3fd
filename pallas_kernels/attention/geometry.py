"""What both attention back ends need to know about the cache."""

from dataclasses import dataclass

PAGE_SIZE = 64
# The kernel copies rows in bands of this many. Shared memory is tiled, so a range of columns is
# contiguous only within one band.
BAND = 8
# Stands in for -inf as a running maximum, so that a row with no visible key stays finite.
NO_SCORE = -1e30


@dataclass(frozen=True)
class Geometry:
    """Where a cache row keeps its keys and values, and how they are scored.

    A row is `kv_heads` spans of `span` values. In a span the key comes first and the value
    starts at `value_start`. MLA has one span, whose value is the front of its key.
    """

    kv_heads: int
    key_dim: int
    value_start: int
    value_dim: int
    scale: float
    window: int | None = None

    @property
    def span(self) -> int:
        return max(self.key_dim, self.value_start + self.value_dim)

    @classmethod
    def latent(cls, width: int, value_dim: int, scale: float) -> "Geometry":
        return cls(1, width, 0, value_dim, scale)

    @classmethod
    def grouped(cls, kv_heads: int, head_dim: int, window: int | None) -> "Geometry":
        return cls(kv_heads, head_dim, head_dim, head_dim, head_dim**-0.5, window)
