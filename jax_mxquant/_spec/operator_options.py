"""The options that the manuals of the two Ascend operators allow."""

from jax_mxquant._spec.formats import ACLNN_NUMBERS, E2M1, Format
from jax_mxquant._spec.schemes import Blocks

DST_TYPES = tuple(ACLNN_NUMBERS)
TILES = Blocks((-2, -1), 32)
BLOCK_SIZES = range(32, 1025, 32)


def round_modes(format: Format) -> tuple[str, ...]:
    return ("rint", "floor", "round") if format.packed else ("rint",)


def scale_rules(format: Format, blocks: Blocks) -> dict[tuple[int, float], str]:
    """The scale rule of each allowed (scale_alg, dst_type_max)."""
    rules: dict[tuple[int, float], str] = {(0, 0): "floor"}
    if not format.packed and not blocks.are_tiles:
        rules[1, 0] = "rceil"
    if format == E2M1 and blocks.size == 32:
        rules |= {(2, 6): "max6", (2, 0): "max6", (2, 7): "max7"}
    return rules
