"""Reaches a board through its jump hosts, checks each one's key and logs in."""

import ipaddress
import logging
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import Any

from paramiko import AuthenticationException, Channel, SSHException, Transport
from paramiko.ssh_exception import IncompatiblePeer

from crosskern.boards.board import Unreachable
from crosskern.boards.ssh import algorithms
from crosskern.boards.ssh.config import Hop, route
from crosskern.boards.ssh.host_keys import KnownKeys
from crosskern.boards.ssh.identities import offers
from crosskern.boards.ssh.keys import SshKeys
from crosskern.errors import BoardFailure, ConnectionLost

BROKEN = (SSHException, OSError, EOFError)
_CONNECT_TIMEOUT = 20  # seconds
_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or its thread prints each fault with a traceback


class _TimedSocket:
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


def log_in(keys: SshKeys, stack: ExitStack) -> Transport:
    """Connects and logs in to the board. Closing the stack closes the connection."""
    transport, patience = None, keys.patience
    for hop in route(keys):
        link = _dial(hop, transport, min(patience, _CONNECT_TIMEOUT), stack)
        wire: Any = _TimedSocket(link, patience)
        transport = stack.enter_context(Transport(wire))
        transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = patience
        try:
            _check_host(hop, transport, _remote_address(link))
            _authenticate(hop, transport)
        except IncompatiblePeer as error:
            raise BoardFailure(
                f"{hop} offers only algorithms that paramiko lacks or your SSH config leaves out ({error}); check its "
                "KexAlgorithms, HostKeyAlgorithms, Ciphers and MACs. For SHA-1, also `pip install 'paramiko<5'`"
            ) from None
        except BROKEN:
            raise ConnectionLost(f"{hop} did not complete an SSH login; check that it runs sshd there") from None
        algorithms.renew_session_keys(transport, hop, stack)
    assert transport
    return transport


def _dial(hop: Hop, previous: Transport | None, seconds: float, stack: ExitStack) -> socket.socket | Channel:
    try:
        if previous:
            return previous.open_channel("direct-tcpip", (hop.host, hop.port), ("127.0.0.1", 0), timeout=seconds)
        if hop.proxy_command:
            return _proxy(hop.proxy_command, stack)
        return stack.enter_context(_connect(hop, seconds))
    except (*BROKEN, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "text", None) or error
        limits = [
            f"{x} {hop.setting(x)}" for x in ("AddressFamily", "BindAddress") if hop.setting(x) not in ("", "any")
        ]
        way = f" with {' and '.join(limits)}" if limits else ""
        raise Unreachable(f"cannot reach {hop}{way} ({cause}); check its address, and that it is on") from None


def _connect(hop: Hop, seconds: float) -> socket.socket:
    """Connects to the first address that answers. `create_connection` cannot be limited to one address family."""
    wanted = _FAMILIES.get(hop.setting("AddressFamily"), socket.AF_UNSPEC)
    failure = OSError("it has no address")
    for family, kind, _, _, address in socket.getaddrinfo(hop.host, hop.port, wanted, socket.SOCK_STREAM):
        try:
            with ExitStack() as stack:
                link = stack.enter_context(socket.socket(family, kind))
                link.settimeout(seconds)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if source := hop.setting("BindAddress"):
                    link.bind((source, 0))
                link.connect(address)
                stack.pop_all()
                return link
        except OSError as error:
            failure = error
    raise failure


def _proxy(command: str, stack: ExitStack) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(f"exec {command}", shell=True, stdin=theirs.fileno(), stdout=theirs.fileno())
    stack.enter_context(process)
    stack.callback(process.kill)
    return stack.enter_context(ours)


def _remote_address(link: socket.socket | Channel) -> str | None:
    """The address that answered, if that is another machine and no proxy stands between."""
    if isinstance(link, Channel) or link.family == socket.AF_UNIX:
        return None
    address: str = link.getpeername()[0]
    return None if ipaddress.ip_address(address).is_loopback else address


def _check_host(hop: Hop, transport: Transport, address: str | None) -> None:
    known = KnownKeys(hop)
    algorithms.restrict(transport, hop, known.knows_kind)
    transport.start_client()
    known.check(transport.get_remote_server_key(), address)


def _authenticate(hop: Hop, transport: Transport) -> None:
    with suppress(AuthenticationException):
        transport.auth_none(hop.user)  # many development images ask for nothing
    if transport.is_authenticated():
        return
    methods = hop.setting("PreferredAuthentications") or "publickey"
    if hop.setting("PubkeyAuthentication") in ("false", "no") or "publickey" not in methods.split(","):
        raise BoardFailure(
            f"your SSH config allows no login with a key to {hop.alias}, and crosskern has no other; "
            "allow it in PubkeyAuthentication and PreferredAuthentications"
        )
    notes: list[str] = []
    is_refused = False
    with ExitStack() as stack:
        for name, key_type, key in offers(hop, notes, stack):
            if not algorithms.allow_signatures(transport, hop, key_type):
                notes.append(f"{name} is not among the PubkeyAcceptedAlgorithms")
                continue
            with suppress(SSHException):
                transport.auth_publickey(hop.user, key)
            if transport.is_authenticated():
                return
            notes.append(f"{name} was refused")
            if not transport.is_active():
                break
            is_refused = True
    if not (transport.is_active() or is_refused):
        raise EOFError
    raise BoardFailure(
        f"{hop} accepted no key for the user {hop.user} ({'; '.join(notes) or 'none was found'}); "
        "install one there with ssh-copy-id, and name it with identity_file or add it to ssh-agent"
    )
