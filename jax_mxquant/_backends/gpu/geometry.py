"""The tile that the kernel holds in registers: BLOCK rows of TILE_BLOCKS blocks."""

BLOCK = 32
TILE_BLOCKS = 8
TILE_WIDTH = TILE_BLOCKS * BLOCK
