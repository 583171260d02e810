"""The SSH config has the effect that it has on OpenSSH's own client, which each test runs too."""

import os
import pwd
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from paramiko import PKey

from crosskern.boards.choice import choose_board
from crosskern.boards.ssh.config import route
from crosskern.boards.ssh.connection import Connection
from crosskern.boards.ssh.host_keys import KnownKeys
from crosskern.boards.ssh.login import log_in
from crosskern.errors import BoardFailure
from tests.support.lab import USER, eventually, make_key, public
from tests.support.models import run


def address(alias):
    return choose_board(f"ssh://{alias}").boards[0].keys


def configure(lab, board, text):
    """Every file is named in full, since ssh would look for the usual ones in the account's real home folder."""
    (lab.ssh / "config").write_text(
        f"""{text}
            Match all
              HostName 127.0.0.1
              Port {board.port}
              User {USER}
              UserKnownHostsFile {lab.ssh}/known_hosts
              GlobalKnownHostsFile none
              BatchMode yes
              StrictHostKeyChecking yes
              UpdateHostKeys no
              KexAlgorithms curve25519-sha256  # the default is slow
              {"" if "IdentityFile" in text else f"IdentityFile {lab.key}"}
        """
    )


def ssh_logs_in(lab):
    return not subprocess.run(["ssh", "-qnF", lab.ssh / "config", "pi", "true"], capture_output=True).returncode


def refusal():
    """Why crosskern cannot log in, or "" if it can."""
    try:
        with ExitStack() as stack:
            assert log_in(address("pi"), stack).is_authenticated()
    except BoardFailure as error:
        return str(error)
    return ""


def assert_as_ssh(lab, words, case):
    """Both log in if `words` is empty, and otherwise both refuse."""
    assert ssh_logs_in(lab) == (not words), case
    message = refusal()
    assert words in message and bool(message) == bool(words), (case, message)


CONFIG = """
    Host a
      Include one
      HostName first # comment
    Host *.lab !c.lab
      HostName=%h.example
      user "quoted"
    Host Upper
      Port 2
    Match originalhost d
      Port 4
      User early
    Match user early
      HostName by-user
    Match Host=other User nobody
      HostName wrong
    Host e
      HostName 10.1.2.3
    Match host 10.* !exec "test %n = f"
      Port 5
    Match final host first
      User final
    Match canonical host f
      Port 6
    Match final all
      Port 9
"""


@pytest.mark.parametrize("alias", ["a", "b.lab", "c.lab", "d", "e", "f", "Upper"])
def test_the_host_port_and_user_are_those_of_ssh(lab, alias):
    (lab.ssh / "one").write_text("Port 1\nHost other\nUser included\n")
    (config := lab.ssh / "config").write_text(CONFIG)
    expected = dict(line.split(" ", 1) for line in run("ssh", "-TG", "-F", config, alias).splitlines())
    (hop,) = route(address(alias))
    assert [hop.host, str(hop.port), hop.user] == [expected[key] for key in ("hostname", "port", "user")]


def test_a_match_block_leads_through_its_jump_hosts(lab):
    first, second, board = lab.board(), lab.board(), lab.board()
    text = f"""Host pi
                 HostName 127.0.0.1
               Match final originalhost pi host 127.0.0.1 user {USER}
                 ProxyJump gate-of-%n,%r@127.0.0.1:{second.port}
               Host gate-of-pi
                 Port {first.port}"""
    configure(lab, board, text)
    assert_as_ssh(lab, "", "jumps")
    assert [part.logins() for part in (first, second, board)] == [2, 2, 2]
    configure(lab, board, "Host pi\n ProxyJump gate\nHost gate\n ProxyJump pi")
    assert "in a circle" in refusal()


def test_tokens_name_the_files_that_ssh_opens(lab, monkeypatch):
    board = lab.board()
    monkeypatch.setenv("FOLDER", str(lab.folder))
    name = "%C %h %i %k %L %l %n %p %r %u %%"
    text = f"""IdentityFile "${{FOLDER}}/key {name}"
               UserKnownHostsFile /dev/null "${{FOLDER}}/known {name}"
               ProxyCommand sh -c 'echo %h %n %p %r %% >> proxied; exec busybox nc %h %p'
               HostKeyAlias Known"""
    configure(lab, board, text)
    known = re.search("userknownhostsfile /dev/null (.*)", run("ssh", "-TGF", lab.ssh / "config", "pi"))[1]
    Path(known).write_text(f"known {public(board.host_keys[0])}\n")
    lab.key.rename(known.replace("/known ", "/key "))
    assert_as_ssh(lab, "", "tokens")
    assert (lab.folder / "proxied").read_text() == f"127.0.0.1 pi {board.port} {USER} %\n" * 2
    configure(lab, board, "IdentityFile %z")
    assert_as_ssh(lab, "has %z", "an unknown token")


def test_known_hosts(lab):
    configure(lab, board := lab.board(), "")
    key, second, other = *map(public, board.host_keys), public(make_key(lab.folder / "other"))
    ported = f"[127.0.0.1]:{board.port}"
    for text, words in {
        f"127.0.0.1 {key}": "",
        f"127.0.0.* {other}\n127.0.0.1 {key}": "",
        f"127.0.0.1 {other}": "is unknown",
        f"127.0.0.1 {second}": "is unknown",
        f"[127.0.0.1]:1 {key}": "is unknown",
        f"127.0.0.1 {key}\n{ported} {other}": "has changed",
        f"127.0.0.1 {other}\n{ported} {second}": "",
        f"127.0.0.1 {key}\n@revoked 127.0.0.1 {key}": "is revoked",
        f"127.0.0.1 {key}\n@revoked {ported} {key}": "is revoked",
        f"{ported} {key}\n@revoked * {other}": "",
        f"@cert-authority * {key}": "is unknown",
        f"nonsense\n  {ported}\t{key} a note\r": "",
    }.items():
        (lab.ssh / "known_hosts").write_text(f"{text}\n")
        assert_as_ssh(lab, words, text)


def test_a_command_that_lists_known_hosts(lab):
    board = lab.board()
    (lab.ssh / "known_hosts").unlink()
    key = public(board.host_keys[1])
    for command, words in {
        f"/bin/echo %H '{key}'": "",
        "/bin/echo %H %t %K": "",
        f"/bin/echo elsewhere {key}": "is unknown",
        f"/bin/echo %H {public(lab.key)}": "has changed",
        "/bin/false": "KnownHostsCommand",
    }.items():
        configure(lab, board, f"KnownHostsCommand {command}")
        assert_as_ssh(lab, words, command)


def test_revoked_host_keys(lab):
    board = lab.board()
    own, other = f"{board.host_keys[1]}.pub", f"{lab.key}.pub"
    run("ssh-keygen", "-s", lab.key, "-h", "-I", "host", own)
    for name, text in {
        "own": f"# stolen\n\n{public(lab.key)}\n{Path(own).read_text()}",
        "certificate": Path(own.replace(".pub", "-cert.pub")).read_text(),
        "other": public(lab.key),
        "empty": "",
        "damaged": "nonsense\n",
        "cut": "SSHKRL\n\0\0",
    }.items():
        (lab.folder / name).write_text(text)
    run("ssh-keygen", "-k", "-f", "own.krl", own)
    run("ssh-keygen", "-k", "-f", "other.krl", other)
    for name, words in {
        **dict.fromkeys(["own", "own.krl", "certificate"], "is revoked in"),
        **dict.fromkeys(["other", "other.krl", "empty"], ""),
        **dict.fromkeys(["missing", "damaged", "cut"], "the RevokedHostKeys of"),
    }.items():
        configure(lab, board, f"RevokedHostKeys {lab.folder / name}")
        assert_as_ssh(lab, words, name)


def test_the_key_of_the_address_is_checked_too(lab):
    """ssh makes no such check on loopback, so this one stops short of a connection."""
    key, other = PKey.from_path(lab.key), public(make_key(lab.folder / "other"))
    (lab.ssh / "known_hosts").write_text(f"pi {public(lab.key)}\n192.0.2.1 {other}\n")
    KnownKeys(*route(address("pi"))).check(key, "192.0.2.1")
    (lab.ssh / "config").write_text("CheckHostIP yes")
    KnownKeys(*route(address("pi"))).check(key, "192.0.2.2")
    with pytest.raises(BoardFailure, match=r"has changed.*-R 192\.0\.2\.1"):
        KnownKeys(*route(address("pi"))).check(key, "192.0.2.1")


@pytest.fixture
def agent(lab, monkeypatch):
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as process:
        try:
            eventually((lab.folder / "agent").exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
            yield
        finally:
            process.terminate()


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_certificates(lab, agent, kind):
    key, authority = lab.folder / "key", make_key(lab.folder / "authority")
    run("ssh-keygen", "-q", "-t", kind, "-b", "1024", "-N", "", "-f", key)
    run("ssh-keygen", "-s", authority, "-I", "user", "-n", USER, key)
    certificate, board = lab.folder / "key-cert.pub", lab.board(key=key)
    configure(lab, board, f"IdentityFile {key}")
    assert_as_ssh(lab, "", "a certificate that the server does not know")
    text = certificate.read_text()
    certificate.write_text("damaged")
    assert_as_ssh(lab, "", "a damaged certificate")
    (board.home / ".ssh/authorized_keys").write_text(f"cert-authority {public(authority)}\n")
    assert_as_ssh(lab, "key-cert.pub is not a certificate", "the bare key")
    certificate.write_text(text)
    assert_as_ssh(lab, "", "the certificate beside the key")
    run("ssh-add", key)
    configure(lab, board, "")
    assert_as_ssh(lab, "", "the agent's certificate")
    run("ssh-add", "-D")
    certificate.rename("elsewhere")
    configure(lab, board, f"IdentityFile {key}\nCertificateFile elsewhere")
    assert_as_ssh(lab, "", "CertificateFile")
    run("ssh-add", key)
    configure(lab, board, "CertificateFile elsewhere")
    assert_as_ssh(lab, "", "CertificateFile with the agent's key")


def test_which_keys_are_offered(lab, agent):
    board = lab.board(key=(key := make_key(lab.folder / "key")))
    run("ssh-add", key)
    for text, words in {
        "": "",
        "IdentityAgent $SSH_AUTH_SOCK": "",
        "IdentityAgent none": "accepted no key",
        "IdentitiesOnly yes": "accepted no key",
        f"IdentitiesOnly yes\nIdentityFile {key}.pub": "",
        "PubkeyAuthentication no": "allows no login with a key",
        "PreferredAuthentications password": "allows no login with a key",
        "PubkeyAcceptedAlgorithms -ssh-ed25519": "not among the PubkeyAcceptedAlgorithms",
    }.items():
        configure(lab, board, text)
        assert_as_ssh(lab, words, text)


def test_algorithms_and_sizes(lab):
    run("ssh-keygen", "-q", "-t", "rsa", "-b", "1024", "-N", "", "-f", rsa := lab.folder / "rsa")
    offered = ["Ciphers=aes256-ctr,aes128-cbc", "MACs=hmac-sha2-512,hmac-md5", "PubkeyAcceptedAlgorithms=-rsa-sha2-512"]
    offered += ["KexAlgorithms=curve25519-sha256,curve25519-sha256@libssh.org", f"HostKey={rsa}"]
    board = lab.board(key=rsa, options=[f"-o{setting}" for setting in offered])
    with (lab.ssh / "known_hosts").open("a") as file:
        print(f"[127.0.0.1]:{board.port} {public(rsa)}", file=file)
    for text, words in {
        "Ciphers aes128-cbc\nMACs hmac-md5\nKexAlgorithms curve25519-sha256\nHostKeyAlgorithms rsa-sha2-256": "",
        "Ciphers -aes256-ctr": "no acceptable ciphers",
        "MACs -hmac-sha2-512": "no acceptable macs",
        "KexAlgorithms ecdh-sha2-nistp256": "no acceptable kex",
        "HostKeyAlgorithms ssh-ed25519": "has changed",
        "HostKeyAlgorithms ecdsa-sha2-nistp521": "no acceptable host key",
        "HostKeyAlgorithms rsa-sha2-256\nRequiredRSASize 2048": "host key of",
        "HostKeyAlgorithms ecdsa-sha2-nistp256\nRequiredRSASize 2048": "rsa has fewer bits than RequiredRSASize",
        "PubkeyAcceptedAlgorithms rsa-sha2-512": "accepted no key",
    }.items():
        configure(lab, board, f"IdentityFile {rsa}\n{text}\nPubkeyAcceptedAlgorithms rsa-sha2-256")
        assert_as_ssh(lab, words, text)


def test_the_way_to_the_host(lab):
    board = lab.board()
    configure(lab, board, "BindAddress 127.0.0.9\nAddressFamily inet")
    assert_as_ssh(lab, "", "bound")
    assert board.log.read_text().count(f"Accepted publickey for {USER} from 127.0.0.9") == 2
    configure(lab, board, "AddressFamily inet6")
    assert_as_ssh(lab, "with AddressFamily inet6", "another family")


def test_session_keys_are_renewed_in_time(lab):
    configure(lab, board := lab.board(options=["-oLogLevel=DEBUG1"]), "RekeyLimit 1G 1")
    with closing(Connection(address("pi"))) as connection:
        eventually(lambda: board.log.read_text().count("SSH2_MSG_NEWKEYS received") > 1, 10)
        assert connection.run("echo", "alive").output == b"alive\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("BindInterface lo", "has BindInterface for pi"),
        ("ProxyCommand true\nProxyUseFdpass yes", "has ProxyUseFdpass for pi"),
        ("PubkeyAuthentication host-bound", "has PubkeyAuthentication host-bound for pi"),
        ("Ciphers chacha20-poly1305@openssh.com", "the Ciphers of your SSH config"),
        ("HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com", "the HostKeyAlgorithms of your SSH config"),
        ("RekeyLimit 1M", "has a RekeyLimit below 512M for pi"),
        ("Prot 22", ".ssh/config: line 1: Bad configuration option: prot"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(lab, text, words):
    configure(lab, board := lab.board(), text)
    assert words in refusal() and not board.logins()


def test_the_home_folder_is_that_of_the_variable(lab):
    account = Path(pwd.getpwuid(os.getuid()).pw_dir)
    (hop,) = route(address("pi"))
    assert hop.known_hosts[0] == lab.ssh / "known_hosts" and lab.key in hop.identities
    (lab.ssh / "config").write_text(f"UserKnownHostsFile ~/a %d/b {account}/c\nIdentityFile %d/d\nIdentityAgent ~/e")
    (hop,) = route(address("pi"))
    found = [*hop.known_hosts[:3], *hop.identities, Path(hop.setting("IdentityAgent"))]
    assert found == [lab.folder / "a", lab.folder / "b", account / "c", lab.folder / "d", lab.folder / "e"]


@pytest.mark.parametrize(
    ("account", "system", "status", "words"),
    [
        ("lab", "Port 2\nUser system", 0, "1 system\n"),
        ("elsewhere", "Port 2\nUser system", 0, "1 system\n"),
        ("elsewhere", "Include /none ssh_config.d/*", 1, "needs an absolute path"),
        (None, "", 1, "needs an entry for the user id 0"),
    ],
)
def test_the_system_config_comes_after_that_of_the_user(lab, account, system, status, words):
    """In a mount namespace, which has a password database and a system config of its own."""
    (lab.folder / "passwd").write_text(f"root:*:0:0::{lab.folder.parent / account}:/bin/sh\n" if account else "")
    (lab.folder / "system").write_text(system)
    (lab.folder / "lookup").write_text("passwd: files\n")
    (lab.ssh / "config").write_text("Host pi\n Port 1\nHost other\n User own")
    mounts = {"passwd": "/etc/passwd", "lookup": "/etc/nsswitch.conf", "system": "/etc/ssh/ssh_config"}
    script = "".join(f"mount --bind {name} {place}; " for name, place in mounts.items()) + 'exec "$@"'
    code = "from crosskern.boards.ssh import openssh; x = openssh.settings(['pi']); print(*x['port'], *x['user'])"
    assert words in run("unshare", "-rm", "sh", "-ec", script, "sh", sys.executable, "-c", code, status=status)


def test_without_ssh_the_message_says_what_to_install(lab, monkeypatch):
    monkeypatch.setenv("PATH", str(lab.folder))
    assert "cannot run ssh (No such file or directory); install OpenSSH's client" in refusal()
