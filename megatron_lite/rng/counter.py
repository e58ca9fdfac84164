"""The hash, and the distributions drawn from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

# The multipliers of Chris Wellons' "lowbias32" mixer, a bijection on 32 bits.
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B


def derive_key(*labels: int | str) -> int:
    """A 63-bit key that digests its labels, such as (seed, site, step)."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, labels)).encode()) >> 1


def draw_seed() -> int:
    """A seed from torch's CPU generator, for modules built without one."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded_generator(key: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generator on `device` for code that cannot use the hash, and restore it after."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
    else:
        generator = torch.default_generator
    state = generator.get_state()
    generator.manual_seed(key)
    try:
        yield
    finally:
        generator.set_state(state)


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _mix_(x: Tensor) -> Tensor:
    # torch has no unsigned shifts, so the masks clear the bits that the sign would fill.
    spare = x >> 16
    x ^= spare.bitwise_and_(0xFFFF)
    x *= _signed(MIX_FIRST)
    x ^= torch.bitwise_right_shift(x, 15, out=spare).bitwise_and_(0x1FFFF)
    x *= _signed(MIX_SECOND)
    x ^= torch.bitwise_right_shift(x, 16, out=spare).bitwise_and_(0xFFFF)
    return x


def random_bits(key: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Uniform int32 values of shape `[*rows.shape, len(columns)]`, from int64 coordinates.

    In 32-bit arithmetic, with k0, k1 and r0, r1 the low and high words of the key and the row:

        mix(mix(mix(r0 ^ k0) + r1 + k1) ^ mix(mix(column ^ k1) + k0))

    Both inner terms are bijections, so no two rows (below 2^32) and no two columns repeat each other.
    """
    low = _signed(key)
    high = _signed(key >> 32)
    rows = rows.contiguous()
    by_row = _mix_(_mix_(rows.to(torch.int32) ^ low) + (rows >> 32).to(torch.int32) + high)
    by_column = _mix_(_mix_(columns.to(torch.int32) ^ high) + low)
    return _mix_(by_row.unsqueeze(-1) ^ by_column)


def normal(key: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Standard normal float64 values, by the inverse CDF of `random_bits`."""
    uniform = random_bits(key, rows, columns).to(torch.float64).add_(0.5).mul_(2.0**-31)
    return uniform.erfinv_().mul_(2.0**0.5)


@dataclass(frozen=True)
class Dropout:
    """One dropout mask. `rows` (int64) gives the global row of each vector along the last dimension."""

    probability: float
    key: int
    rows: Tensor

    @property
    def threshold(self) -> int:
        """An element is kept if its signed `random_bits` are at least this."""
        return min(round(self.probability * 2**32), 2**32 - 1) - 2**31

    @property
    def scale(self) -> float:
        return 1.0 / (1.0 - self.probability)

    def keep(self, width: int) -> Tensor:
        """The bool mask, of shape `[*rows.shape, width]`."""
        columns = torch.arange(width, device=self.rows.device)
        return random_bits(self.key, self.rows, columns) >= self.threshold
