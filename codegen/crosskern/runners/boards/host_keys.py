"""known_hosts, read as OpenSSH reads it: paramiko's reader knows no wildcards and no revoked keys."""

import base64
import hmac
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from paramiko import PKey

from crosskern.errors import BoardFailure
from crosskern.runners.boards.ssh_config import Hop


@dataclass(frozen=True)
class _Entry:
    file: Path
    is_revoked: bool
    kind: str
    key: str


class KnownKeys:
    """Of one host."""

    def __init__(self, hop: Hop) -> None:
        self._hop = hop
        self._entries = [entry for file in hop.known_hosts for entry in _read(file, hop.key_name.lower())]

    def knows_kind(self, algorithm: str) -> bool:
        kind = "ssh-rsa" if algorithm.startswith("rsa-") else algorithm
        return any(entry.kind == kind and not entry.is_revoked for entry in self._entries)

    def check(self, key: PKey) -> None:
        hop, shown = self._hop, f"{key.get_name()} {key.fingerprint}"
        same = [entry for entry in self._entries if entry.key == key.get_base64()]
        if revoked := next((entry for entry in same if entry.is_revoked), None):
            raise BoardFailure(f"the host key of {hop} ({shown}) is revoked in {revoked.file}; give the host a new one")
        if same:
            return
        if other := next((entry for entry in self._entries if not entry.is_revoked), None):
            forget = shlex.join(["ssh-keygen", "-f", str(other.file), "-R", hop.key_name])
            raise BoardFailure(
                f"the host key of {hop} has changed to {shown}, so it may be another machine; "
                f"if it was reinstalled, forget the old key with `{forget}` and run again"
            )
        if hop.known_hosts[0].is_char_device():
            raise BoardFailure(
                f"the host key of {hop} is unknown ({shown}), and your SSH config keeps none; "
                "give the board a known_hosts file in the inventory"
            )
        line = shlex.quote(f"{hop.key_name} {key.get_name()} {key.get_base64()}")
        raise BoardFailure(
            f"the host key of {hop} is unknown ({shown}); if that is its key, log in once with ssh, "
            f"or add it to known_hosts with `echo {line} >> {shlex.quote(str(hop.known_hosts[0]))}`"
        )


def _read(file: Path, name: str) -> Iterator[_Entry]:
    try:
        lines = file.read_text("utf-8-sig", "replace").splitlines()
    except FileNotFoundError:
        return
    except OSError as error:
        raise BoardFailure(f"cannot read {file}: {error.strerror}") from None
    for line in lines:
        fields = re.match(r"\s*(@revoked\s+)?([^@#\s]\S*)\s+(\S+)\s+(\S+)", line)
        if fields and _names(fields[2], name):
            yield _Entry(file, bool(fields[1]), fields[3], fields[4])


def _names(hosts: str, name: str) -> bool:
    if hashed := re.fullmatch(r"\|1\|([\w+/]{27}=)\|(.*)", hosts, re.ASCII):
        digest = hmac.digest(base64.b64decode(hashed[1], b"+_"), name.encode(), "sha1")
        return base64.b64encode(digest).decode() == hashed[2]
    matching = [pattern for pattern in hosts.lower().split(",") if _matches(pattern.removeprefix("!"), name)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
