"""The files of a folder or an archive, seen alike. Archives are read into memory, never unpacked to disk."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from neurodnn.errors import NeuroDNNError, first_line

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_UNPACKED_BYTES = 8 << 30
# What listing a member costs, so that endless empty ones reach the limit too.
_MEMBER_BYTES = 1024

# A file's path below the root, in parts.
Name = tuple[str, ...]


@dataclass(frozen=True)
class Tree:
    """Files in sorted order, each a path or its contents. Hidden files are left out."""

    root: Path
    files: Mapping[Name, Path | bytes]

    def place(self, name: Name) -> Path:
        """Where a file is, for messages."""
        held = self.files[name]
        return held if isinstance(held, Path) else self.root.joinpath(*name)

    def read(self, name: Name) -> bytes:
        held = self.files[name]
        with reading(self.place(name)):
            return held.read_bytes() if isinstance(held, Path) else held


def open_tree(path: Path) -> Tree:
    """A file that is no archive makes a tree of one."""
    files: dict[Name, Path | bytes]
    with reading(path):
        if path.is_dir():
            files = dict(_walk(path, (), ()))
        elif path.name.lower().endswith(ARCHIVES):
            members = _zipped(path) if path.suffix.lower() == ".zip" else _tarred(path)
            files = {PurePosixPath(name.replace("\\", "/").lstrip("/")).parts: held for name, held in members}
        else:
            files = {(path.name,): path}
    return Tree(path, {name: files[name] for name in sorted(files) if name and not any(map(_is_hidden, name))})


def check_unpacked(size: int, path: Path) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise NeuroDNNError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Give a part of it, or an unpacked folder of "
            "images or an .npy file, which are read a batch at a time."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report the ways in which a damaged, compressed or encrypted file fails."""
    try:
        yield
    except PermissionError as error:
        raise NeuroDNNError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except (
        *(OSError, EOFError, ValueError, RuntimeError, MemoryError, OverflowError),
        *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    ) as error:
        raise NeuroDNNError(f"Cannot read {path}: {first_line(error)}. Download or save it again.") from error


def _is_hidden(part: str) -> bool:
    return part.startswith((".", "__MACOSX"))


def _walk(folder: Path, name: Name, above: tuple[Path, ...]) -> Iterator[tuple[Name, Path]]:
    """Class folders are often links, so links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    for entry in list(os.scandir(folder)):
        if entry.is_file():
            yield (*name, entry.name), Path(entry)
        elif entry.is_dir() and not _is_hidden(entry.name):
            yield from _walk(Path(entry), (*name, entry.name), (*above, real))


def _zipped(path: Path) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(member.file_size + _MEMBER_BYTES for member in archive.infolist()), path)
        for member in archive.infolist():
            if not member.filename.endswith("/"):
                with archive.open(member) as file:
                    yield member.filename, file.read(member.file_size + 1)


def _tarred(path: Path) -> Iterator[tuple[str, bytes]]:
    total = 0
    with tarfile.open(path) as archive:
        for member in archive:
            total += member.size + _MEMBER_BYTES
            check_unpacked(total, path)
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, file.read()
        # tarfile takes a damaged or missing header for the end. A whole archive has a block of zeros there.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends early")
        # The checksum of compressed data comes last.
        while rest := archive.fileobj.read(1 << 20):
            total += len(rest)
            check_unpacked(total, path)
