"""Reports reach the disk whole or not at all."""

import os
from contextlib import suppress
from pathlib import Path


def write_whole(path: Path, content: str | bytes) -> None:
    """Text as UTF-8. What cannot be replaced, like a pipe or a file mounted into a container, is written over."""
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    real = path.resolve()
    if not path.exists():
        real.parent.mkdir(parents=True, exist_ok=True)
    is_stream = path.exists() and (not path.is_file() or path.is_relative_to("/dev"))
    if not is_stream and os.access(real.parent, os.W_OK):
        draft = real.with_name(f".crosskern-{os.urandom(8).hex()}")
        try:
            draft.write_bytes(data)
            with suppress(OSError):
                draft.chmod(real.stat().st_mode)
            with suppress(OSError):
                draft.replace(real)
                return
        finally:
            draft.unlink(missing_ok=True)
    path.write_bytes(data)
