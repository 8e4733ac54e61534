"""Files that outlive the process. One that is damaged, or could not be written, reads as missing."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("ATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "attn"


def path_of(identity: object, suffix: str) -> Path:
    return directory() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.{suffix}"


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if checksum == _checksum(path, content) else None


def publish(path: Path, content: bytes) -> None:
    """By renaming, so that processes may race."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(content + _checksum(path, content))
            draft.replace(path)


def _checksum(path: Path, content: bytes) -> bytes:
    """Covers the name too, so that one file cannot stand in for another."""
    return hashlib.sha256(path.name.encode() + content).digest()
