"""Text for people. Names come from files, so they are never passed on as terminal codes."""

import re
from collections.abc import Iterable
from typing import Any

import tqdm

_QUIET_SECONDS = 2


def printable(text: object) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def size(count: int) -> str:
    step = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**step:.1f} {('B', 'kB', 'MB', 'GB')[step]}"


def table(rows: Iterable[list[str]]) -> list[str]:
    return [name.ljust(6) + "".join(cell.rjust(12) for cell in cells) for name, *cells in rows]


def summarized(names: Iterable[str]) -> list[str]:
    """Names that differ only in their numbers become one, with stars and a count."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    return [
        printable(each[0] if len(each) == 1 else f"{pattern} ({len(each)})")
        for pattern, each in groups.items()
    ]


def by_reason(reasons: dict[str, str]) -> list[str]:
    """Lines that list the names under each reason."""
    lines = []
    for reason in dict.fromkeys(reasons.values()):
        names = summarized(name for name in reasons if reasons[name] == reason)
        lines += [f"  {reason}:", *(f"    {name}" for name in names)]
    return lines


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm.tqdm:
    """A bar on standard error, by default only for jobs that take more than a moment."""
    return tqdm.tqdm(items, **{"delay": _QUIET_SECONDS, "mininterval": 1, "leave": False} | options)


def progress_in_bytes(total: int) -> tqdm.tqdm:
    return progress(total=total, unit="B", unit_scale=True)
