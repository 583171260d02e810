"""Restricts a connection to the algorithms, key sizes and limits that the SSH config allows."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from paramiko import PKey, Transport

from crosskern.boards.ssh.config import Hop
from crosskern.errors import BoardFailure

CERTIFICATE = "-cert-v01@openssh.com"  # how the name of its type ends
_RSA_SIGNATURES = ("rsa-sha2-512", "rsa-sha2-256", "ssh-rsa")
_SYNONYMS = {"curve25519-sha256": "curve25519-sha256@libssh.org"}  # paramiko knows only the second


def restrict(transport: Transport, hop: Hop, is_known: Callable[[str], bool]) -> None:
    """Applies the config's algorithm lists. Host key types that are already known are preferred."""
    security = transport.get_security_options()
    security.kex = _common(hop, "KexAlgorithms", security.kex)
    security.ciphers = _common(hop, "Ciphers", security.ciphers)
    security.digests = _common(hop, "MACs", security.digests)
    allowed = _common(hop, "HostKeyAlgorithms", security.key_types)
    security.key_types = sorted(allowed, key=lambda name: not is_known("ssh-rsa" if name in _RSA_SIGNATURES else name))


def _common(hop: Hop, keyword: str, supported: Sequence[str]) -> list[str]:
    """The algorithms that both the config and paramiko allow, in the config's order."""
    allowed = dict.fromkeys(_SYNONYMS.get(name, name) for name in hop.setting(keyword).split(","))
    if not (common := [name for name in allowed if name in supported]):
        raise BoardFailure(
            f"the {keyword} of your SSH config for {hop.alias} has none that paramiko supports; "
            f"allow one of {', '.join(supported)}"
        )
    return common


def is_too_small(key: PKey, hop: Hop) -> bool:
    return key.get_name().startswith("ssh-rsa") and key.get_bits() < int(hop.setting("RequiredRSASize") or 1024)


def allow_signatures(transport: Transport, hop: Hop, key_type: str) -> bool:
    """Restricts the next login to the signatures that the config accepts for this key. False if there are none."""
    accepted = (hop.setting("PubkeyAcceptedAlgorithms") or hop.setting("PubkeyAcceptedKeyTypes")).split(",")
    if not key_type.startswith("ssh-rsa"):
        return key_type in accepted
    suffix = key_type.removeprefix("ssh-rsa")
    transport.disabled_algorithms = {"pubkeys": [name for name in _RSA_SIGNATURES if name + suffix not in accepted]}
    return any(name in _RSA_SIGNATURES for name in transport.preferred_pubkeys)


def renew_session_keys(transport: Transport, hop: Hop, stack: ExitStack) -> None:
    """Renews the session keys at the interval that RekeyLimit sets, if any, until the stack is closed."""
    if not (seconds := int(hop.setting("RekeyLimit").split()[1])):
        return
    packetizer: Any = transport.packetizer
    closed = threading.Event()
    stack.callback(closed.set)

    def renew() -> None:
        while not closed.wait(seconds):
            packetizer._trigger_rekey()  # `renegotiate_keys` could cut into an exchange that is under way

    threading.Thread(target=renew, daemon=True).start()
