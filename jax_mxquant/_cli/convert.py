"""The command `convert`, which chooses layers by patterns."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from jax_mxquant.checkpoint import _converting
from jax_mxquant.checkpoint._sources import Source


def run(folder: Path, target: Path, format: str, select: list[str], skip: list[str]) -> None:
    known, source = _converting.as_target_format(format), Source.of(folder)
    selected, skipped = (
        _matches("--select", select, source.types),
        _matches("--skip", skip, source.types),
    )
    _converting.run(
        source, target, known, selected.__contains__ if select else None, skipped.__contains__
    )


def _matches(flag: str, patterns: list[str], names: Collection[str]) -> set[str]:
    """A pattern stands for whole parts of a name, so layers.1 is not layers.10."""
    found = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not matches:
            raise ValueError(
                f"{flag} must match whole parts of a tensor's name, with * for any text, such as "
                f"{max(names, default='')!r}; got {pattern!r}, which matches none"
            )
        found |= matches
    return found
