"""Cuts a matrix into tiles, one for each program of an elementwise kernel."""

from functools import lru_cache

import triton
import triton.language as tl

# With 1,024 columns a thread loads 16 bytes at a time, and reuses per-column work over four rows.
_TILE_ELEMENTS = 4096
_TILE_COLUMNS = 1024


def count_tiles(length: int, size: int) -> int:
    """`triton.cdiv`, which is slow on the host because it serves the compiler too."""
    return -(-length // size)


@lru_cache(maxsize=256)
def tiling(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid, and the kernel's ROWS and COLUMNS."""
    columns = min(triton.next_power_of_2(max(width, 1)), _TILE_COLUMNS)
    tile_rows = _TILE_ELEMENTS // columns
    # One axis, because CUDA caps the others at 65,535.
    grid = (count_tiles(rows, tile_rows) * count_tiles(width, columns),)
    return grid, {"ROWS": tile_rows, "COLUMNS": columns}


@triton.jit
def tile(
    rows: tl.int64, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows (int64, `[ROWS]`), its columns (`[1, COLUMNS]`), and the mask of real elements.

    Load per-row values with the rows as they are and add the axis afterwards. Loaded as `[ROWS, 1]`, they
    are read again for every element that a thread holds.
    """
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % across) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row[:, None] < rows) & (column < width)


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Values in fp32, and zeros where `mask` is false."""
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)
