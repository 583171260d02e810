"""Reaches a board through its jump hosts, checks each one's key and logs in."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from paramiko import AuthenticationException, Channel, PKey, SSHException, Transport
from paramiko.agent import AgentSSH
from paramiko.ssh_exception import IncompatiblePeer

from crosskern.errors import BoardFailure, ConnectionLost
from crosskern.runners.boards.host_keys import KnownKeys
from crosskern.runners.boards.inventory import Board
from crosskern.runners.boards.ssh_config import Hop, route

BROKEN = (SSHException, OSError, EOFError)
_CONNECT_TIMEOUT = 20  # seconds

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or its thread prints each fault with a traceback


class Unreachable(BoardFailure):
    """Nothing answers at the address."""


class _Wire:
    """A socket that ends after too long a silence, since several of paramiko's waits have no limit of their own."""

    def __init__(self, inner: socket.socket | Channel, patience: float) -> None:
        self._inner, self._patience, self._heard = inner, patience, time.monotonic()
        self._is_tcp = isinstance(inner, socket.socket) and inner.family != socket.AF_UNIX

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def recv(self, size: int) -> bytes:
        if self._is_tcp:  # sshd holds a small reply back until the last is acknowledged, which takes Linux 40 ms
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        try:
            data = self._inner.recv(size)
        except TimeoutError:
            if time.monotonic() - self._heard > self._patience:
                return b""
            raise
        self._heard = time.monotonic()
        return data


def log_in(board: Board, stack: ExitStack) -> Transport:
    """Closing the stack closes the connection."""
    transport, patience = None, board.keys.patience
    for hop in route(board):
        wire: Any = _Wire(_dial(hop, transport, min(patience, _CONNECT_TIMEOUT), stack), patience)
        transport = stack.enter_context(Transport(wire))
        transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = patience
        try:
            _check_host(hop, transport)
            _authenticate(hop, transport)
        except IncompatiblePeer as error:
            raise BoardFailure(
                f"{hop} offers only algorithms that paramiko has dropped ({error}); "
                "upgrade its sshd, or `pip install 'paramiko<5'`"
            ) from None
        except BROKEN:
            raise ConnectionLost(f"{hop} did not complete an SSH login; check that it runs sshd there") from None
    assert transport
    return transport


def _dial(hop: Hop, previous: Transport | None, seconds: float, stack: ExitStack) -> socket.socket | Channel:
    try:
        if previous:
            return previous.open_channel("direct-tcpip", (hop.host, hop.port), ("127.0.0.1", 0), timeout=seconds)
        if hop.proxy_command:
            return _proxy(hop.proxy_command, stack)
        direct = stack.enter_context(socket.create_connection((hop.host, hop.port), seconds))
        direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return direct
    except (*BROKEN, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "text", None) or error
        raise Unreachable(f"cannot reach {hop} ({cause}); check its address, and that it is on") from None


def _proxy(command: str, stack: ExitStack) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(f"exec {command}", shell=True, stdin=theirs.fileno(), stdout=theirs.fileno())
    stack.enter_context(process)
    stack.callback(process.kill)
    return stack.enter_context(ours)


def _check_host(hop: Hop, transport: Transport) -> None:
    known, security = KnownKeys(hop), transport.get_security_options()
    security.key_types = sorted(security.key_types, key=known.knows_kind, reverse=True)
    transport.start_client()
    known.check(transport.get_remote_server_key())


def _authenticate(hop: Hop, transport: Transport) -> None:
    with suppress(AuthenticationException):
        transport.auth_none(hop.user)  # many development images ask for nothing
    if transport.is_authenticated():
        return
    tried: list[str] = []
    is_refused = False
    with ExitStack() as stack:
        for key in _keys(hop, tried, stack):
            with suppress(SSHException):
                transport.auth_publickey(hop.user, key)
            if transport.is_authenticated():
                return
            if not transport.is_active():
                break
            is_refused = True
    if not (transport.is_active() or is_refused):
        raise EOFError
    raise BoardFailure(
        f"{hop} accepted no key for the user {hop.user} ({'; '.join(tried) or 'none was found'}); "
        "install one there with ssh-copy-id, and name it with identity_file or add it to ssh-agent"
    )


def _keys(hop: Hop, tried: list[str], stack: ExitStack) -> Iterator[PKey]:
    """It notes what became of each, and never what a file holds."""
    for path in hop.identities:
        try:
            key = PKey.from_path(path)
        except OSError as error:
            tried.append(f"{path}: {error.strerror}")
        except TypeError:
            tried.append(f"{path} has a passphrase, so it works only through ssh-agent")
        except Exception:
            tried.append(f"{path} is not a private key that paramiko reads")
        else:
            tried.append(f"{path} was refused")
            yield key
    named = {word for path in hop.identities for word in _public_key(path)}
    offered = _agent_keys(hop.agent, stack)
    for key in sorted(offered, key=lambda key: key.get_base64() not in named):
        if key.get_base64() in named or not hop.identities_only:
            tried.append(f"ssh-agent's {key.fingerprint} was refused")
            yield key


def _public_key(identity: Path) -> list[str]:
    with suppress(OSError, UnicodeError):
        return Path(f"{str(identity).removesuffix('.pub')}.pub").read_text().split()
    return []


def _agent_keys(address: str, stack: ExitStack) -> tuple[PKey, ...]:
    agent: Any = AgentSSH()  # its subclass Agent knows only $SSH_AUTH_SOCK, and waits for ever
    link = stack.enter_context(socket.socket(socket.AF_UNIX))
    link.settimeout(_CONNECT_TIMEOUT)
    with suppress(*BROKEN):
        link.connect(str(Path(os.path.expandvars(address)).expanduser()))
        agent._connect(link)
    return tuple(agent.get_keys())
