"""Reads an adapter with its flags, its headers and its libraries.

A build sees only copies of these files. So the cache notices any change, and another machine can do the job.
"""

import os
import re
import shlex
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crosskern.build.archive import Archive, most_demanding, read_archive
from crosskern.errors import InputError
from crosskern.system.files import read_file
from crosskern.system.text import decode
from crosskern.targets import Target

_CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++")
_WITH_VALUE = re.compile(r"-I|-isystem|-iquote|-D|-U|-l")
_OTHER_FLAG = re.compile(r"-(std=|[Ofmgw]|W(?!.,)|pthread$)")
# Every file that a text may include, whatever its conditions say. A macro may stand for a header's name.
_INCLUDED = re.compile(rb'(?:include(?:_next)?|#\s*embed|\.incbin)\s*\(?\s*\\?["<]([^"<>\\\0\n]{1,255})')
_NAMED = re.compile(
    rb'(?:define\s+\w+\s+|^-D\w+=)["<]([^"<>\\\0\n]{1,255}\.(?:h|hh|hpp|inc|c|cc|cpp))[">]', re.MULTILINE
)


@dataclass(frozen=True)
class Adapter:
    root: Path  # the other paths start here, apart from the archives' own
    source: Path
    headers: tuple[Path, ...]
    folders: tuple[Path, ...]  # to look for headers in
    libraries: tuple[Path, ...]
    archives: tuple[Archive, ...]  # what the libraries hold
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    reading: str  # differs each time if -l names a library, since crosskern cannot see whether that has changed

    @property
    def is_cxx(self) -> bool:
        return self.source.suffix.lower() in _CXX_SUFFIXES

    @property
    def target_name(self) -> str:
        """The most basic target that runs all of its libraries."""
        if not self.archives:
            return "native"
        code = most_demanding({archive.code for archive in self.archives}, "the libraries are")
        target = replace(self.archives[0], code=code).target
        return target.name if target else "native"

    def objection(self, target: Target) -> str:
        return next((f"{x.path} {reason}" for x in self.archives if (reason := x.objection(target))), "")

    def suits(self, target: Target) -> bool:
        return not self.objection(target)

    @property
    def paths(self) -> list[Path]:
        return [self.root / path for path in dict.fromkeys((self.source, *self.headers, *self.libraries))]


def read_adapter(source: Path, libraries: Sequence[Path], flags: str) -> Adapter:
    """Headers are looked for in the folders that `flags` name, and then in the adapter's and the libraries'."""
    read_file(source, 1)
    if source.suffix.lower() not in (".c", *_CXX_SUFFIXES):
        raise InputError(f"the adapter {source} is neither C nor C++ by its name; end that in .c or .cpp")
    archives, words = tuple(map(read_archive, libraries)), list(_words(flags))
    named = [Path(word[2:]) for word in words if word.startswith("-I")]
    if missing := [folder for folder in named if not folder.is_dir()]:
        raise InputError(f"--adapter-flags: {missing[0]} is not a folder; a path starts at {Path.cwd()}")
    source, libraries = _absolute(source), list(map(_absolute, libraries))
    folders = list(dict.fromkeys((*map(_absolute, named), *(path.parent for path in (source, *libraries)))))
    headers = _headers(source, folders, words)
    root = Path(os.path.commonpath([*folders, *(path.parent for path in headers)]))

    def relative(paths: Sequence[Path]) -> tuple[Path, ...]:
        return tuple(path.relative_to(root) for path in paths)

    compiling = tuple(word for word in words if not word.startswith(("-I", "-l")))
    linking = tuple(word for word in words if word.startswith(("-l", "-pthread", "-fopenmp")))
    reading = uuid.uuid4().hex if any(word.startswith("-l") and word != "-lm" for word in linking) else ""
    files = relative(headers), relative(folders), relative(libraries)
    return Adapter(root, source.relative_to(root), *files, archives, compiling, linking, reading)


def source_text(path: Path) -> bytes:
    """Compilers read any encoding that extends ASCII, but not UTF-16. Other files with a zero byte are data."""
    data = read_file(path)
    is_text = path.suffix.lower() in (".c", ".h", ".hpp", *_CXX_SUFFIXES)
    return decode(data, "replace").encode() if is_text and b"\0" in data else data


def _words(flags: str) -> Iterator[str]:
    """Yields each flag as one word, with its value. Any flag that names a folder of headers becomes -I."""
    try:
        words = iter(shlex.split(flags))
    except ValueError as error:
        raise InputError(f"cannot split --adapter-flags ({error}); quote its words as for a shell") from None
    for word in words:
        if flag := _WITH_VALUE.match(word):
            if not (value := word[flag.end() :] or next(words, "")):
                raise InputError(f"--adapter-flags: {word} needs a value")
            word = f"-I{os.path.expanduser(value)}" if flag[0][1] in "iI" else flag[0] + value  # noqa: PTH111
        elif not _OTHER_FLAG.match(word):
            raise InputError(
                f"--adapter-flags does not take {word}; it takes -I, -D, -U, -std, -O, -f, -m, -W and -l. "
                "Give each library with --library, and a toolchain's settings in a --target-file"
            )
        if bad := re.search(r"[;\0\n\r]|\$<", word):
            raise InputError(f"--adapter-flags has {bad[0]!r} in it, which CMake cannot pass on; do without it")
        yield word


def _headers(source: Path, folders: Sequence[Path], flags: Sequence[str]) -> list[Path]:
    def included(path: Path) -> list[Path]:
        text = source_text(path) + os.fsencode("".join(f"\n{flag}" for flag in flags))
        names = dict.fromkeys(map(os.fsdecode, (*_INCLUDED.findall(text), *_NAMED.findall(text))))
        candidates = (_absolute(folder / name) for name in names for folder in (path.parent, *folders))
        return [candidate for candidate in candidates if os.path.isfile(candidate)]  # noqa: PTH113 - it never raises

    found, waiting = {source}, [source]
    while waiting:
        new = set(included(waiting.pop())) - found
        found |= new
        waiting += new
    return sorted(found - {source})


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name, by which it is included
