"""Asks ssh and ssh-keygen about the user's SSH files, which only they read exactly. It opens no connection."""

import os
import pwd
import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from crosskern.errors import BoardFailure
from crosskern.system.scratch import Scratch

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
_TIMEOUT = 60  # seconds; the config may run commands, and look names up
_LISTS = ("userknownhostsfile", "globalknownhostsfile")
_HOME_IS_EXPANDED = ("userknownhostsfile", "identityagent", "revokedhostkeys")
_RELATIVE_INCLUDE = re.compile(r'^\s*include[\s=]+("?/\S*[ \t]+)*"?[^\s"/#]', re.IGNORECASE | re.MULTILINE)


def call(words: Sequence[str | Path], text: str = "", statuses: Collection[int] = (0,)) -> tuple[int, str]:
    """Runs a program with `text` on stdin, and returns its status and output. A status not in `statuses` raises."""
    try:
        done = subprocess.run(words, input=text.encode(), capture_output=True, timeout=_TIMEOUT, check=False)
    except OSError as error:
        is_openssh = words[0] in ("ssh", "ssh-keygen")
        mend = "install OpenSSH's client (openssh-client)" if is_openssh else "check your SSH config"
        raise BoardFailure(f"cannot run {words[0]} ({error.strerror}); {mend}") from None
    except subprocess.TimeoutExpired:
        raise BoardFailure(
            f"{words[0]} gave no answer in {_TIMEOUT} s; check the commands in your SSH config"
        ) from None
    if done.returncode not in statuses:
        cause = "; ".join(done.stderr.decode(errors="replace").splitlines()) or f"status {done.returncode}"
        raise BoardFailure(f"{words[0]} failed: {cause}")
    return done.returncode, os.fsdecode(done.stdout)


def settings(arguments: Sequence[str]) -> dict[str, list[str]]:
    """What `ssh -G` prints, by keyword in lower case, as if the account's home folder were $HOME."""
    try:
        account = Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        raise BoardFailure(f"ssh needs an entry for the user id {os.getuid()} in /etc/passwd; add one") from None
    if Path.home() == account:
        return _ask(arguments)
    # ssh takes ~ from the password database, and with -F it leaves the system's file out. So it gets both in one.
    config = Path.home() / ".ssh/config"
    if _RELATIVE_INCLUDE.search(system := _read(SYSTEM_CONFIG)):  # it would look in ~/.ssh, and find nothing
        raise BoardFailure(f"with HOME changed, an Include in {SYSTEM_CONFIG} needs an absolute path; give it one")
    with Scratch() as folder:
        own, copy = _read(config), folder / "config"
        copy.write_bytes(os.fsencode(f"{own}\nMatch all\nInclude {SYSTEM_CONFIG}\n"))
        try:
            found = _ask(["-F", str(copy), *arguments])
        except BoardFailure as error:
            raise BoardFailure(str(error).replace(str(copy), str(config))) from None
    usual = [str(account / ".ssh" / name) for name in ("known_hosts", "known_hosts2")]
    for keyword in found.keys() & _HOME_IS_EXPANDED:
        is_usual = found[keyword] == usual
        for position, path in enumerate(found[keyword]):
            moved = _rehomed(Path(path), account)
            # A path that the user wrote in full stays. In an included file, the only sign of one is that it exists.
            if is_usual or not (path in own + system or (_is_file(path) and not _is_file(moved))):
                found[keyword][position] = moved
    return found


def _ask(arguments: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for line in call(["ssh", "-G", "-T", *arguments])[1].split("\n"):
        keyword, _, value = line.partition(" ")
        found.setdefault(keyword.lower(), []).extend(_paths(value) if keyword in _LISTS else [value])
    return found


def _paths(text: str) -> list[str]:
    """Splits a list of paths. ssh joins them with spaces and without quotes, though a path may hold a space."""
    paths: list[str] = []
    for part in re.split(r" (?=[/~])", text):
        is_several = not _is_file(part) and any(map(_is_file, part.split()))
        paths += part.split() if is_several else [part]
    return paths


def _rehomed(path: Path, account: Path) -> str:
    """The path that ssh would have made of a leading ~ or %d, had it followed $HOME."""
    home = Path.home()
    is_at_home = home.is_relative_to(account) and path.is_relative_to(home)  # as ${HOME} gives it
    return str(home / path.relative_to(account) if path.is_relative_to(account) and not is_at_home else path)


def _is_file(path: str) -> bool:
    """Whether it exists and is no folder. Unlike Path's methods, it does not raise on an unreadable folder."""
    return os.access(path, os.F_OK) and not Path(path).is_dir()


def _read(config: Path) -> str:
    try:
        return os.fsdecode(config.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise BoardFailure(f"cannot read {config}: {error.strerror}") from None
