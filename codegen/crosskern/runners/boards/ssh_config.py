"""What ~/.ssh/config says of a board and of the hosts on the way to it."""

import getpass
import glob
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from paramiko import SSHConfig

from crosskern.errors import BoardFailure
from crosskern.runners.boards.inventory import Board

_FILES = ("~/.ssh/config", "/etc/ssh/ssh_config")
_IDENTITIES = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_KEYS = (
    *("hostname", "user", "port", "identityfile", "identitiesonly", "identityagent", "proxyjump", "proxycommand"),
    *("hostkeyalias", "userknownhostsfile", "globalknownhostsfile"),
)
_MAX_DEPTH = 16  # of includes and of jumps, as in OpenSSH


@dataclass(frozen=True)
class Hop:
    host: str
    port: int
    user: str
    key_name: str  # what known_hosts calls it
    known_hosts: tuple[Path, ...]
    identities: tuple[Path, ...]
    identities_only: bool
    agent: str  # the path of its socket, or a $VARIABLE that holds it
    proxy_command: str | None

    def __str__(self) -> str:
        return self.host if self.port == 22 else f"{self.host} port {self.port}"


def route(board: Board) -> list[Hop]:
    """The jump hosts and then the board, for which the inventory overrides the config."""
    keys = board.keys
    try:
        return _route(keys.host, keys.user, keys.port, keys.identity_file, keys.known_hosts)
    except BoardFailure:
        raise
    except Exception as error:  # paramiko raises many kinds; its message could quote a line with a secret
        raise BoardFailure(
            f"cannot follow {' or '.join(_FILES)} for {keys.host} ({type(error).__name__}); "
            f"check it with `ssh -G {shlex.quote(keys.host)}`"
        ) from None


def _route(
    alias: str,
    user: str | None,
    port: int | None,
    identity: str | None = None,
    known_hosts: str | None = None,
    depth: int = 0,
) -> list[Hop]:
    if depth > _MAX_DEPTH:
        raise RecursionError
    given = [f"{key} {value}" for key, value in (("User", user), ("Port", port)) if value]
    paths = [Path(file).expanduser() for file in _FILES]
    lines = [line for path in paths for line in _lines(path, path.parent, alias)]
    options = SSHConfig.from_text("\n".join([*given, *lines])).lookup(alias)
    host, port, user = options["hostname"], int(options.get("port", 22)), options.get("user") or getpass.getuser()

    def files(key: str, default: str) -> list[str]:
        tokens = {"%d": "~", "%h": host, "%n": alias, "%p": str(port), "%r": user}
        return [re.sub("%.", lambda m: tokens.get(m[0], m[0]), name) for name in shlex.split(options.get(key, default))]

    usual = files("userknownhostsfile", "~/.ssh/known_hosts")
    usual += files("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
    identities = [*filter(None, [identity]), *options.get("identityfile", ())] or _IDENTITIES
    hop = Hop(
        host,
        port,
        user,
        options.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}"),
        tuple(Path(file).expanduser() for file in ([known_hosts] if known_hosts else usual)),
        tuple(Path(file).expanduser() for file in identities),
        options.get("identitiesonly", "").lower() == "yes",
        re.sub("^SSH_AUTH_SOCK$", r"$\g<0>", options.get("identityagent", "SSH_AUTH_SOCK")),
        options.get("proxycommand"),
    )
    if options.get("proxyjump", "none").lower() == "none":
        return [hop]
    jumps = (urlsplit(f"ssh://{jump.strip().removeprefix('ssh://')}") for jump in options["proxyjump"].split(","))
    first, *others = (_route(_host(j.netloc), j.username, j.port, depth=depth + 1) for j in jumps)
    return [*first, *(hops[-1] for hops in others), hop]


def _host(address: str) -> str:
    """`urlsplit` would put an alias into lower case."""
    return re.sub(r":\d+$", "", address.rpartition("@")[2]).strip("[]")


def _lines(path: Path, folder: Path, alias: str, depth: int = 0) -> Iterator[str]:
    """What counts of a file, with its includes in place, in the narrower syntax that paramiko reads."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    block = "host *"
    for line in path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else ():
        key, value = re.split(r"\s*=\s*|\s+|$", line.strip(), maxsplit=1)
        if (key := key.lower()) != "proxycommand":
            value = os.path.expandvars(re.sub(r'\s+#[^"]*$', "", value))
        if key in ("host", "match"):
            block = f"{key} {value}"
        elif key in _KEYS:
            yield from (_heading(block, path), f"{key} {value}")
            if key == "proxycommand":  # whichever of the two comes first wins
                yield "proxyjump none"
        elif key == "include":
            patterns = (str(Path(pattern).expanduser()) for pattern in shlex.split(value))
            files = [file for pattern in patterns for file in sorted(glob.glob(pattern, root_dir=folder))]  # noqa: PTH207
            inner = [line for file in files for line in _lines(folder / file, folder, alias, depth + 1)]
            if inner and "applies" in SSHConfig.from_text(f"{_heading(block, path)}\napplies yes").lookup(alias):
                yield from inner


def _heading(block: str, path: Path) -> str:
    """paramiko takes a criterion that it does not know to be true."""
    if not block.startswith("match "):
        return block
    words, criteria = iter(shlex.split(block)[1:]), []
    for word in words:
        name, equals, value = word.partition("=")
        if (name := name.lower()).lstrip("!") in ("exec", "host", "localuser", "originalhost", "user"):
            criteria += [name, value if equals else next(words, "")]
        elif name.lstrip("!") in ("canonical", "final"):
            criteria.append(name)
        elif name != "all":
            raise BoardFailure(f"cannot follow `Match {name}` in {path}; put those settings under Host or Match host")
    return f"match {shlex.join(criteria or ['all'])}"
