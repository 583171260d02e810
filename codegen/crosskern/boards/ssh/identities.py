"""Finds the keys and certificates with which the user may log in to a host."""

import copy
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from paramiko import AgentKey, PKey, SSHException
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob

from crosskern.boards.ssh.algorithms import CERTIFICATE, is_too_small
from crosskern.boards.ssh.config import Hop
from crosskern.boards.ssh.host_keys import holds

_AGENT_TIMEOUT = 20  # seconds
_CERTIFICATE_SUFFIX = "-cert.pub"  # a key's certificate has its name and this


def offers(hop: Hop, notes: list[str], stack: ExitStack) -> Iterator[tuple[str, str, PKey]]:
    """Yields the name, type and signer of each key, alone and then with each of its certificates.

    The reason for leaving a key out is added to `notes`. A file's content never is.
    """
    paths = [Path(str(path).removesuffix(_CERTIFICATE_SUFFIX)) for path in hop.identities]
    certificates = _certificates(hop, paths, notes)
    for name, key in _keys(hop, paths, notes, stack):
        if is_too_small(key, hop):
            notes.append(f"{name} has fewer bits than RequiredRSASize")
        elif key.get_name().endswith(CERTIFICATE):  # the agent's, of which paramiko would send only the inner key
            vars(key)["inner_key"] = None
            yield name, key.get_name(), key
        else:
            yield name, key.get_name(), key
            for path, certificate in certificates.items():
                if holds(certificate.key_blob, key):
                    yield str(path), certificate.key_type, _with_certificate(key, certificate)


def _with_certificate(key: PKey, certificate: PublicBlob) -> PKey:
    certified = AgentKey(key.agent, key.blob) if isinstance(key, AgentKey) else copy.copy(key)
    certified.public_blob = certificate
    return certified


def _certificates(hop: Hop, identities: list[Path], notes: list[str]) -> dict[Path, PublicBlob]:
    """Loads the certificates that CertificateFile names, or else those that lie beside the keys."""
    beside = (Path(f"{str(path).removesuffix('.pub')}{_CERTIFICATE_SUFFIX}") for path in identities)
    found = {}
    for path in hop.files("CertificateFile") or filter(os.path.exists, beside):
        try:
            found[path] = PublicBlob.from_file(str(path))
        except OSError as error:
            notes.append(f"{path}: {error.strerror}")
        except ValueError:
            notes.append(f"{path} is not a certificate")
    return found


def _keys(hop: Hop, paths: list[Path], notes: list[str], stack: ExitStack) -> Iterator[tuple[str, PKey]]:
    for path in paths:
        try:
            with path.open() as file:  # by its own name, paramiko would add the certificate beside it, or fail on that
                key = PKey.from_path(f"/dev/fd/{file.fileno()}")
        except OSError as error:
            is_usual = path.parent == Path.home() / ".ssh" and path.name.startswith("id_")
            if not (is_usual and isinstance(error, FileNotFoundError)):
                notes.append(f"{path}: {error.strerror}")
        except TypeError:
            notes.append(f"{path} has a passphrase, so it works only through ssh-agent")
        except Exception:
            notes.append(f"{path} is not a private key that paramiko reads")
        else:
            yield str(path), key
    named = {word for path in paths for word in _public_key(path)}
    for key in sorted(_agent_keys(hop, stack), key=lambda key: key.get_base64() not in named):
        if key.get_base64() in named or hop.setting("IdentitiesOnly") != "yes":
            yield f"ssh-agent's {key.fingerprint}", key


def _public_key(identity: Path) -> list[str]:
    with suppress(OSError, UnicodeError):
        return Path(f"{str(identity).removesuffix('.pub')}.pub").read_text().split()
    return []


def _agent_keys(hop: Hop, stack: ExitStack) -> tuple[PKey, ...]:
    (address,) = hop.settings.get("identityagent", ["SSH_AUTH_SOCK"])
    if address == "none":
        return ()
    if address == "SSH_AUTH_SOCK" or address.startswith("$"):
        address = os.environ.get(address.removeprefix("$"), "")
    agent: Any = AgentSSH()  # its subclass Agent knows only $SSH_AUTH_SOCK, and waits for ever
    link = stack.enter_context(socket.socket(socket.AF_UNIX))
    link.settimeout(_AGENT_TIMEOUT)
    with suppress(SSHException, OSError, EOFError):
        link.connect(address)
        agent._connect(link)
    return tuple(agent.get_keys())
