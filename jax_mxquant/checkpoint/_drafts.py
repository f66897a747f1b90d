"""Replaces a file in one step, and clears away the drafts of saves that were killed."""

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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once all of it is on the disk."""
    prefix = f"{path.name[:56]}."  # which leaves room for the rest, in any script
    draft = path.with_name(prefix + secrets.token_hex(4) + _SUFFIX)
    try:
        for other in path.parent.glob(_ANY_DRAFT):
            if other.name.startswith(prefix) or other.name.endswith(_SUFFIX):
                _remove_if_abandoned(other)
        with draft.open("xb") as stream:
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
    except OSError as error:
        raise OSError(error.errno, f"{path} could not be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _remove_if_abandoned(draft: Path) -> None:
    with contextlib.suppress(OSError):
        if draft.stat().st_size:  # An empty draft may be about to be locked.
            with draft.open("rb+") as stream:
                _lock(stream)
            draft.unlink()


def _lock(stream: BinaryIO) -> None:
    """Holds until the file is closed, or its process dies. Windows removes no open file anyway."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
