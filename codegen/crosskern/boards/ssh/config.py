"""Reads the user's SSH config for a board and its jump hosts, through `ssh -G`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crosskern.boards.board import split_address
from crosskern.boards.ssh import openssh
from crosskern.boards.ssh.keys import SshKeys
from crosskern.errors import BoardFailure

_MAX_JUMPS = 16
# paramiko's own limit. With a lower one it soon deadlocks, as a channel closes during an exchange.
_REKEY_BYTES = 1 << 29
# ssh -G expands the tokens of ControlPath, so that setting is borrowed to learn the values that only ssh can tell.
_ASKED_TOKENS = "CLilu"


@dataclass(frozen=True)
class Hop:
    alias: str  # the name that was asked for
    settings: Mapping[str, Sequence[str]]  # by keyword in lower case
    own_identity: Path | None = None  # the inventory's
    own_known_hosts: Path | None = None

    def __str__(self) -> str:
        return self.host if self.port == 22 else f"{self.host} port {self.port}"

    def setting(self, keyword: str) -> str:
        """Its value, or "" if it is not set, is `none` or is unknown to this version of ssh."""
        return next(iter(self._values(keyword)), "")

    def _values(self, keyword: str) -> list[str]:
        return [value for value in self.settings.get(keyword.lower(), ()) if value.lower() != "none"]

    @property
    def host(self) -> str:
        return self.settings["hostname"][0]

    @property
    def port(self) -> int:
        return int(self.settings["port"][0])

    @property
    def user(self) -> str:
        return self.settings["user"][0]

    @property
    def proxy_command(self) -> str | None:
        return self.expand(self.setting("ProxyCommand"), is_command=True) or None

    @property
    def identities(self) -> tuple[Path, ...]:
        return (*filter(None, [self.own_identity]), *self.files("IdentityFile"))

    @property
    def known_hosts(self) -> tuple[Path, ...]:
        if self.own_known_hosts:
            return (self.own_known_hosts,)
        own = map(_path, self._values("UserKnownHostsFile"))  # ssh has expanded its tokens
        return (*own, *self.files("GlobalKnownHostsFile"))

    def files(self, keyword: str) -> list[Path]:
        return [_path(self.expand(name)) for name in self._values(keyword)]

    def expand(self, text: str, is_command: bool = False, **more: str) -> str:
        """Replaces the %tokens that ssh leaves until it connects, and each ${VARIABLE} unless a shell will."""
        tokens = dict(zip(_ASKED_TOKENS, self.setting("ControlPath").split(" ", len(_ASKED_TOKENS) - 1), strict=True))
        tokens |= {"%": "%", "d": str(Path.home()), "h": self.host, "n": self.alias, "p": str(self.port)}
        tokens |= {"r": self.user, "k": self.setting("HostKeyAlias") or self.alias, **more}
        tokens["j"] = split_address(self.setting("ProxyJump").rpartition(",")[2])[1]

        def value(match: re.Match[str]) -> str:
            if (found := os.environ.get(match[2]) if match[1] is None else tokens.get(match[1])) is None:
                raise BoardFailure(f"your SSH config for {self.alias} has {match[0]}, which has no value; correct it")
            return found

        return re.sub("%(.?)" if is_command else r"%(.?)|\$\{(.*?)\}", value, text)


def _path(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise BoardFailure(f"{name} starts with the home folder of an unknown user; correct that path") from None


def route(keys: SshKeys) -> list[Hop]:
    """The jump hosts and then the board, for which the inventory overrides the config."""
    identity, known_hosts = (_path(x) if x else None for x in (keys.identity_file, keys.known_hosts))
    options = ["-o", "IdentityFile=none"] if identity else []  # naming any file leaves the usual ones out
    *jumps, last = _route(keys.host, keys.user, keys.port, options, ["exec sh"])
    return [*jumps, replace(last, own_identity=identity, own_known_hosts=known_hosts)]


def _route(
    alias: str, user: str | None, port: int | None, options: list[str], command: list[str], depth: int = 0
) -> list[Hop]:
    if depth > _MAX_JUMPS:
        raise BoardFailure(f"the ProxyJump of {alias} leads round in a circle; correct your SSH config")
    if user:
        options = [*options, "-l", user]
    if port:
        options = [*options, "-p", str(port)]
    asked = " ".join(f"%{token}" for token in _ASKED_TOKENS)
    hop = Hop(alias, openssh.settings([*options, "-S", asked, "-o", "RemoteCommand=none", "--", alias, *command]))
    _refuse_unsupported(hop)
    if not hop.setting("ProxyJump"):
        return [hop]
    # As in ssh, the last jump host is reached through the others, or by its own settings if there are none.
    others, _, last = hop.expand(hop.setting("ProxyJump"), is_command=True).rpartition(",")
    user, host, port = split_address(last)
    options = ["-N", "-J", others] if others else ["-N"]
    return [*_route(host, user, port, options, [], depth + 1), hop]


def _refuse_unsupported(hop: Hop) -> None:
    """Refuses the security and routing settings that our login cannot honour."""
    is_direct = not (hop.setting("ProxyJump") or hop.setting("ProxyCommand"))
    if is_direct and hop.setting("BindInterface"):
        setting, mend = "BindInterface", "give that interface's address as BindAddress instead"
    elif hop.setting("ProxyCommand") and hop.setting("ProxyUseFdpass") == "yes":
        setting, mend = "ProxyUseFdpass", "turn it off, with a ProxyCommand that relays its input and output"
    elif hop.setting("PubkeyAuthentication") == "host-bound":
        setting, mend = "PubkeyAuthentication host-bound", "set it to yes for that host"
    elif 0 < int(hop.setting("RekeyLimit").split()[0]) < _REKEY_BYTES:
        setting, mend = "a RekeyLimit below 512M", "raise it for that host"
    else:
        return
    raise BoardFailure(f"your SSH config has {setting} for {hop.alias}, which crosskern cannot honour; {mend}")
