"""Writes a file or a folder in one step, and clears away the drafts of jobs that were killed."""

import contextlib
import os
import platform
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Another machine's locks may not show here, so a draft's name says where it is being written.
_SUFFIX = f".{zlib.crc32(platform.node().encode()):08x}.partial"
_ANY_DRAFT = f"*.{'[0-9a-f]' * 8}.{'[0-9a-f]' * 8}.partial"
_LOCK, _CONTENT = "lock", "unfinished"  # in the draft of a folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once all of it is on the disk."""
    with _draft_of(path) as draft, draft.open("xb") as stream:
        with contextlib.suppress(OSError):  # With no locks, no draft is ever removed.
            _lock(stream)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        if sys.platform == "win32":
            stream.close()
        draft.replace(path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that gets the name `path` once it is filled. It replaces only an empty one."""
    place = path.resolve()
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise FileExistsError(f"{path} exists, and is never overwritten; name a new folder")
    if place.exists() and (os.path.ismount(place) or place.samefile(os.curdir)):
        raise FileExistsError(f"{path} is in use, and cannot be replaced; name a new folder in it")
    place.parent.mkdir(parents=True, exist_ok=True)
    with _draft_of(place) as draft:
        (draft / _CONTENT).mkdir(parents=True)
        with (draft / _LOCK).open("xb", buffering=0) as stream:
            with contextlib.suppress(OSError):
                _lock(stream)
            stream.write(b"\n")
            yield draft / _CONTENT
            with contextlib.suppress(FileNotFoundError):
                place.rmdir()  # which fails if it has been filled meanwhile
            (draft / _CONTENT).rename(place)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A new name beside `path`. Whatever is left under it is removed."""
    prefix = f"{path.name[:56]}."  # which leaves room for the rest, in any script
    draft = path.with_name(prefix + secrets.token_hex(4) + _SUFFIX)
    try:
        for other in path.parent.glob(_ANY_DRAFT):
            if other.name.startswith(prefix) or other.name.endswith(_SUFFIX):
                _remove_if_abandoned(other)
        yield draft
    except OSError as error:
        is_ours = error.filename is None or Path(str(error.filename)).is_relative_to(draft)
        if error.errno is None or (draft.is_dir() and not is_ours):  # It is about a source.
            raise
        cause = os.strerror(error.errno)
        raise OSError(error.errno, f"{path} could not be written: {cause}") from None
    finally:
        with contextlib.suppress(OSError):
            _remove(draft)


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    else:
        draft.unlink()


def _remove_if_abandoned(draft: Path) -> None:
    with contextlib.suppress(OSError):
        locked = draft / _LOCK if draft.is_dir() else draft
        if locked.stat().st_size:  # An empty one may be about to be locked.
            with locked.open("rb+") as stream:
                _lock(stream)
            _remove(draft)


def _lock(stream: BinaryIO) -> None:
    """Holds until the file is closed, or its process dies. Windows removes no open file anyway."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
