"""Decides, as OpenSSH does, whether a host's key is the one that the user trusts."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paramiko import Message, PKey
from paramiko.pkey import PublicBlob

from crosskern.boards.ssh import openssh
from crosskern.boards.ssh.algorithms import is_too_small
from crosskern.boards.ssh.config import Hop
from crosskern.errors import BoardFailure

_STDIN = Path("/dev/stdin")
_KRL = b"SSHKRL\n\0"  # how a key revocation list starts


@dataclass(frozen=True)
class _Entry:
    file: Path | None  # None for the output of KnownHostsCommand
    is_revoked: bool
    kind: str
    key: str

    @property
    def source(self) -> str:
        return str(self.file or "the output of KnownHostsCommand")


class KnownKeys:
    """The keys that known_hosts and KnownHostsCommand list for one host."""

    def __init__(self, hop: Hop) -> None:
        self._hop = hop
        self._name = hop.setting("HostKeyAlias") or _with_port(hop.host, hop.port)

    @cached_property
    def _kinds(self) -> set[str]:
        return {entry.kind for entry in self._entries(self._name, "ORDER") if not entry.is_revoked}

    def knows_kind(self, kind: str) -> bool:
        return kind in self._kinds

    def check(self, key: PKey, address: str | None = None) -> None:
        """Raises unless the key is trusted. `address` is the peer's, if it is remote and reached without a proxy."""
        hop = self._hop
        if is_too_small(key, hop):
            raise BoardFailure(
                f"the RSA host key of {hop} has {key.get_bits()} bits, fewer than RequiredRSASize; give it a new one"
            )
        for file in hop.files("RevokedHostKeys"):
            if _is_listed(key, file):
                raise self._revoked(key, str(file))
        if not (self._is_trusted(key, self._name, "HOSTNAME") or self._is_trusted_on_any_port(key)):
            raise self._unknown(key)
        if address and hop.setting("CheckHostIP") == "yes":  # an address that has no entry is no objection
            self._is_trusted(key, _with_port(address, hop.port), "ADDRESS")

    def _is_trusted(self, key: PKey, name: str, reason: str) -> bool:
        """False if the name has no key at all. If this key is revoked, or the name has only others, it raises."""
        entries = self._entries(name, reason, key)
        same = [entry for entry in entries if entry.key == key.get_base64()]
        if revoked := next((entry for entry in same if entry.is_revoked), None):
            raise self._revoked(key, revoked.source)
        if not same and (other := next((entry for entry in entries if not entry.is_revoked), None)):
            mend = f"correct {other.source}"
            if other.file:
                mend = f"forget the old key with `{shlex.join(['ssh-keygen', '-f', str(other.file), '-R', name])}`"
            raise BoardFailure(
                f"the host key of {self._hop} has changed to {_shown(key)}, so it may be another machine; "
                f"if it was reinstalled, {mend} and run again"
            )
        return bool(same)

    def _is_trusted_on_any_port(self, key: PKey) -> bool:
        """An entry without a port vouches for its key on every port. Another key there is no sign of a change."""
        if self._name == self._hop.host or self._hop.setting("HostKeyAlias"):
            return False
        entries = self._entries(self._hop.host, "HOSTNAME", key)
        return any(x.key == key.get_base64() for x in entries) and self._is_trusted(key, self._hop.host, "HOSTNAME")

    def _entries(self, name: str, reason: str, key: PKey | None = None) -> list[_Entry]:
        hop = self._hop
        entries = [entry for file in hop.known_hosts if _exists(file) for entry in _find(name, file)]
        if (command := hop.setting("KnownHostsCommand")) and not hop.own_known_hosts:
            facts = (key.get_name(), key.fingerprint, key.get_base64()) if key else ("NONE",) * 3
            tokens = {"H": name, "I": reason, **dict(zip("tfK", facts, strict=True))}
            try:
                output = openssh.call([hop.expand(word, False, **tokens) for word in shlex.split(command)])[1]
            except (BoardFailure, ValueError) as error:
                raise BoardFailure(f"cannot use the KnownHostsCommand of {hop.alias}: {error}") from None
            entries += _find(name, None, output)
        return entries

    def _revoked(self, key: PKey, source: str) -> BoardFailure:
        return BoardFailure(
            f"the host key of {self._hop} ({_shown(key)}) is revoked in {source}; give the host a new one"
        )

    def _unknown(self, key: PKey) -> BoardFailure:
        hop = self._hop
        if not (hop.own_known_hosts or hop.setting("UserKnownHostsFile")) or hop.known_hosts[0].is_char_device():
            return BoardFailure(
                f"the host key of {hop} is unknown ({_shown(key)}), and your SSH config keeps none; "
                "give the board a known_hosts file in the inventory"
            )
        line = shlex.quote(f"{self._name} {key.get_name()} {key.get_base64()}")
        return BoardFailure(
            f"the host key of {hop} is unknown ({_shown(key)}); if that is its key, log in once with ssh, "
            f"or add it to known_hosts with `echo {line} >> {shlex.quote(str(hop.known_hosts[0]))}`"
        )


def holds(blob: bytes, key: PKey) -> bool:
    """Whether a public key or a certificate is that of the key. Both have the key's own fields in one piece."""
    fields = Message(key.asbytes())
    fields.get_string()  # the type, which a certificate spells otherwise
    return fields.get_remainder() in blob


def _with_port(host: str, port: int) -> str:
    return host if port == 22 else f"[{host}]:{port}"


def _shown(key: PKey) -> str:
    return f"{key.get_name()} {key.fingerprint}"


def _exists(file: Path) -> bool:
    try:
        return file.exists()
    except OSError as error:
        raise BoardFailure(f"cannot read {file}: {error.strerror}") from None


def _find(name: str, file: Path | None, text: str = "") -> list[_Entry]:
    """The entries for a name, in a known_hosts file or else in the text. Those of authorities are left out."""
    _, output = openssh.call(["ssh-keygen", "-q", "-F", name, "-f", file or _STDIN], text, statuses=(0, 1))
    entries = []
    for words in map(str.split, output.split("\n")):
        marker = words.pop(0) if words and words[0].startswith(("@", "#")) else ""
        if marker in ("", "@revoked") and len(words) >= 3:
            entries.append(_Entry(file, marker == "@revoked", words[1], words[2]))
    return entries


def _is_listed(key: PKey, file: Path) -> bool:
    """Whether a file of RevokedHostKeys has the key. One that cannot be read might, so that is a failure."""
    try:
        if (data := file.read_bytes()).startswith(_KRL):
            line = f"{key.get_name()} {key.get_base64()}\n"
            return openssh.call(["ssh-keygen", "-Q", "-f", file, _STDIN], line, statuses=(0, 1))[0] == 1
        lines = filter(None, map(str.strip, data.decode(errors="replace").split("\n")))
        return any(holds(PublicBlob.from_string(line).key_blob, key) for line in lines if not line.startswith("#"))
    except OSError as error:
        cause = error.strerror
    except BoardFailure as error:
        cause = str(error)
    except ValueError:
        cause = "it has a line that is not a public key"
    raise BoardFailure(f"cannot read {file}, the RevokedHostKeys of your SSH config ({cause}); mend that file")
