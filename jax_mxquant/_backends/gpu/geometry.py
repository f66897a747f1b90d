"""The tiles that the kernel holds in registers, and how its four warps share one."""

from typing import NamedTuple

BLOCK = 32
RUN = 8  # the neighbours that a lane holds: one 16-byte load, or one word of FP4
WARPS = 4
WIDEST = 8  # blocks


class Tile(NamedTuple):
    """Some rows of some blocks. No block crosses warps, so shared memory is not needed."""

    rows: int
    blocks: int
    has_columns: bool  # whether blocks run down it

    @classmethod
    def within(cls, rows: int, blocks: int, has_columns: bool) -> "Tile":
        """The largest that suits a matrix. It may have a few rows more than a short one."""
        across = min(1 << blocks.bit_length() - 1, WIDEST)
        tile = cls(BLOCK if has_columns else BLOCK * WIDEST // across, across, has_columns)
        return tile._replace(rows=min(tile.rows, rows + -rows % tile.step))

    @property
    def warps_down(self) -> int:
        """A narrow tile leaves warps over, which can take more rows if those are independent."""
        return 1 if self.has_columns else WARPS // self.warps_across

    @property
    def warps_across(self) -> int:
        return min(self.blocks, WARPS)

    @property
    def warp_shape(self) -> tuple[int, int]:
        """The rows and blocks that the 32 lanes of a warp load at once."""
        blocks = self.blocks // self.warps_across
        return RUN // blocks, blocks

    @property
    def step(self) -> int:
        """The rows that all warps load at once."""
        return self.warps_down * self.warp_shape[0]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.rows, self.blocks, BLOCK // RUN, RUN
