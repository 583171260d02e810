"""Reads Blueoil's expected values, `<set>/NNN_<tensor>:<index>.npy` in a .tar.gz, without unpacking to disk."""

import gzip
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from crosskern.arrays import parse_array
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.system.files import LFS_POINTER, read_file

SUFFIXES = (".tar.gz", ".tgz")
MAX_UNPACKED = 4 << 30  # bytes
MAX_ARRAY = 1 << 30
MAX_MEMBERS = 100_000
_CHUNK = 1 << 20  # tarfile reads a header in one piece, so this bounds headers too
_NUMBERED = re.compile(r"([0-9]{3,9})_(.+)\.npy", re.DOTALL | re.IGNORECASE)


class _BoundedGzip(gzip.GzipFile):
    """A gzip stream that limits each read and the total size, whatever sizes the archive states."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _CHUNK:
            raise tarfile.ReadError(f"a header of {size} bytes")
        self._check(self.tell() + size)
        return super().read(size)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._check(offset)
        return super().seek(offset, whence)

    def _check(self, position: int) -> None:
        if position > MAX_UNPACKED:
            raise InputError(f"{self.name} unpacks to more than {MAX_UNPACKED} bytes; pack fewer layers into it")


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with _BoundedGzip(path) as stream, tarfile.TarFile(fileobj=stream) as archive:
            yield archive
    except InputError:
        raise
    except Exception as error:  # gzip, zlib and tarfile raise many kinds of error on damaged bytes
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if read_file(path, len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the archive; fetch it with `git lfs pull`") from None
        raise InputError(f"{path} is truncated, damaged or not a .tar.gz ({error}); copy it again") from None


def _numbered(member: tarfile.TarInfo) -> re.Match[str] | None:
    return _NUMBERED.fullmatch(PurePosixPath(member.name).name)


def is_case(path: Path) -> bool:
    """Whether it is an archive of numbered arrays. An unreadable one counts, so that it is reported and not skipped."""
    if not path.name.lower().endswith(SUFFIXES) or path.is_dir():
        return False
    try:
        with _opened(path) as archive:
            return any(map(_numbered, islice(archive, MAX_MEMBERS)))
    except InputError:
        return True


def _key(tensor: str) -> str:
    """File names have `_` for a tensor's `/`, and at times for its `:`."""
    return re.sub("[/:]", "_", tensor)


def _tensor_key(name: str) -> str:
    return _key(name if re.search(r":[0-9]+$", name) else f"{name}:0")


@dataclass(frozen=True)
class _Entry:
    number: int
    key: str
    member: tarfile.TarInfo


@dataclass(frozen=True)
class TarballCase:
    path: Path

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def count(self, role: str) -> None:
        """A set does not say which of its tensors are inputs and outputs."""

    def read(self, role: str, names: Sequence[str], are_chosen: bool) -> list[Array]:
        """A model's only input is number 000 and its only output the highest. Any others are found by name."""
        if len(names) == 1 and not are_chosen:
            number = 0 if role == "input" else max(1, *(entry.number for entry in self._entries))
            members = [self._only([e for e in self._entries if e.number == number], f"the {role}, number {number:03}")]
        else:
            members = [
                self._only([e for e in self._entries if e.key == key], f"the {role} {name!r}")
                for name, key in zip(names, map(_tensor_key, names), strict=True)
            ]
        with _opened(self.path) as archive:
            return [self._array(archive, member) for member in members]

    def layers(self, names: Sequence[str]) -> dict[str, Array]:
        """Reads the named tensors that the set has. Tensors whose file names would be the same are left out."""
        keys = list(map(_tensor_key, names))
        uses, entries = Counter(keys), defaultdict(list)
        for entry in self._entries:
            entries[entry.key].append(entry)
        members = {
            name: self._only(entries[key], f"the tensor {name!r}")
            for name, key in zip(names, keys, strict=True)
            if entries[key] and uses[key] == 1
        }
        with _opened(self.path) as archive:  # in the archive's order, as going back means unpacking it again
            return {
                name: self._array(archive, member)
                for name, member in sorted(members.items(), key=lambda item: item[1].offset_data)
            }

    def _only(self, entries: Sequence[_Entry], what: str) -> tarfile.TarInfo:
        if len(entries) != 1:
            found = " and ".join(entry.member.name for entry in entries) or "no file"
            raise InputError(f"{self.path} has {found} for {what}; pack it again with one, or name another tensor")
        return entries[0].member

    def _array(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Array:
        if member.size > MAX_ARRAY:
            raise InputError(f"{member.name} in {self.path} has more than {MAX_ARRAY} bytes; put it in a case folder")
        archive.fileobj.seek(member.offset_data)
        data = b"".join(archive.fileobj.read(min(_CHUNK, rest)) for rest in range(member.size, 0, -_CHUNK))
        return parse_array(data, f"{member.name} in {self.path}")

    @cached_property
    def _entries(self) -> list[_Entry]:
        """Checks the whole archive, and lists its numbered arrays."""
        entries = []
        with _opened(self.path) as archive:
            for position, member in enumerate(archive):
                self._check(member, position)
                if (match := _numbered(member)) and member.isfile():
                    entries.append(_Entry(int(match[1]), _key(match[2]), member))
            # tarfile takes a damaged header for the end, and gzip's checksum comes last.
            while rest := archive.fileobj.read(_CHUNK):
                if rest.count(0) < len(rest):
                    raise tarfile.ReadError("data follows its last readable file")
        if not entries:
            raise InputError(f"{self.path} has no files named NNN_<tensor>.npy; pack it again")
        return entries

    def _check(self, member: tarfile.TarInfo, position: int) -> None:
        name = PurePosixPath(member.name)
        if position >= MAX_MEMBERS:
            raise InputError(f"{self.path} has more than {MAX_MEMBERS} files; pack fewer layers into it")
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"{self.path} has {member.name}, which leads out of it; pack it with relative paths")
        if not (member.isfile() or member.isdir()) or member.issparse() or member.size < 0:
            raise InputError(f"{self.path} has {member.name}, which is a link or a special file; pack plain files only")
