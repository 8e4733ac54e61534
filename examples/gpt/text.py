"""Reads text files as documents of bytes."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 32 << 20  # more than a short run can look at
DOCUMENT_START = re.compile(rb"(?<=\n\n\n)(?=[^\n])")  # two blank lines: a new definition, or a new chapter


class Text(NamedTuple):
    documents: list[bytes]
    summary: str


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [folder for folder in root.iterdir() if folder.name != "test" and (folder / "__init__.py").exists()]
    return sorted([*root.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))])


def read_text(paths: Sequence[Path]) -> Text:
    """Reads files, and the text files under folders. A file that is named outright must be text."""
    paths = [match for path in paths for match in _matches(path)]
    documents, files, skipped, room = [], 0, 0, MAX_BYTES
    for file, named in _files(paths):
        try:
            content = _content(file, room)
        except ValueError:
            if named:
                raise
            skipped += 1
            continue
        documents += filter(None, DOCUMENT_START.split(content))
        files += 1
        room -= len(content)
        if room <= 0:
            break
    if not documents:
        raise ValueError(f"there is no {'UTF-8 ' * bool(skipped)}text in {', '.join(map(str, paths))}")
    summary = f"{MAX_BYTES - room:,} bytes; documents: {len(documents):,}; files: {files:,}"
    summary += f"; skipped as binary, not UTF-8 or unreadable: {skipped:,}" if skipped else ""
    return Text(documents, summary + (f"; stopped reading at {MAX_BYTES >> 20} MiB" if room <= 0 else ""))


def _matches(path: Path) -> list[Path]:
    """No shell has seen the names that `make demo` passes, so `~` and patterns are expanded here."""
    found = [path] if path.exists() else sorted(map(Path, glob.glob(os.path.expanduser(path))))
    if not found:
        raise ValueError(f"{path} does not exist")
    return found


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    for path in paths:
        if not path.is_dir():
            yield path, True
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = _visible(subfolders)
            yield from ((file, False) for name in _visible(names) if (file := Path(folder, name)).is_file())


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _content(file: Path, room: int) -> bytes:
    """With no byte order mark, and with Unix line ends."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(room)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from error
    if "\0" in text:
        raise ValueError(f"{file} is not plain text: it holds NUL bytes (unpack it, or save it as UTF-8)")
    return text.encode()[:room]
