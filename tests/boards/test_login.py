"""Keys, jump hosts and the inventory."""

import os
import re
import subprocess
import sys

import pytest

from crosskern import InputError, verify
from tests.support.lab import SERVERS, USER, eventually, make_key, public
from tests.support.models import crosskern, doubling_suite, run


@pytest.fixture
def suite(tmp_path):
    return doubling_suite(tmp_path / "suite")


def refusal(suite, board="b"):
    (result,) = verify(suite, board=board)
    assert (result.exit_status, result.stage) == (3, "deploy")
    return result.message


@pytest.mark.parametrize("kind", SERVERS)
def test_a_wrong_key_is_refused_and_no_secret_is_shown(lab, suite, kind):
    right = make_key(lab.folder / "right key", "rsa")
    lab.enter("b", board := lab.board(kind, right))
    lab.enter("right", board, identity_file="right key")
    (lab.ssh / "id_rsa").write_text(right.read_text()[:-200])
    output = crosskern("verify", suite, "--board", "b", "--junit", "r.xml", "--json", "r.json", status=3)
    assert "accepted no key" in output and "id_ed25519 was refused" in output and "id_rsa is not a private" in output
    written = output + (lab.folder / "r.xml").read_text() + (lab.folder / "r.json").read_text()
    assert not any(line in written for key in (right, lab.key) for line in key.read_text().splitlines())
    assert not board.root.exists() and verify(suite, board="right")


@pytest.mark.parametrize("kind", SERVERS)
def test_the_mends_for_a_changed_and_an_unknown_host_key_work(lab, suite, kind):
    lab.enter("b", board := lab.board(kind))
    (lab.ssh / "known_hosts").write_text(f"[127.0.0.1]:{board.port} {public(make_key(lab.folder / 'other'))}\n")
    for words in ("has changed", "is unknown"):
        message = refusal(suite)
        assert words in message and run("ssh-keygen", "-lf", board.host_keys[0]).split()[1] in message
        assert not board.logins() and not board.root.exists()
        run("sh", "-c", re.search("`(.*)`", message)[1])
    assert verify(suite, board="b")


def test_known_hosts_may_be_hashed_wild_or_revoked(lab, suite):
    lab.enter("b", board := lab.board())
    known, key = lab.ssh / "known_hosts", public(board.host_keys[1])
    run("ssh-keygen", "-H", "-f", known)
    assert "127.0.0.1" not in known.read_text() and verify(suite, board="b")
    known.write_text(f"# a comment\nnonsense\n@cert-authority * {key}\nelsewhere,[127.0.0.?]:* {key} note\n")
    assert verify(suite, board="b")
    known.write_text(f"*,![127.*]:{board.port} {key}\n")
    assert "is unknown" in refusal(suite)
    known.write_text(f"* {key}\n@revoked * {key}\n")
    assert "is revoked" in refusal(suite)


def test_a_key_with_a_passphrase_works_through_the_agent(lab, suite, monkeypatch):
    lab.enter("b", lab.board())
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually((lab.folder / "agent").exists)
            run("ssh-add", lab.key, env=os.environ | {"SSH_AUTH_SOCK": "agent"})
            run("ssh-keygen", "-p", "-N", "a secret", "-f", lab.key)
            assert "has a passphrase" in refusal(suite)
            monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
            assert verify(suite, board="b")
        finally:
            agent.terminate()


def test_aliases_and_jumps(lab, suite):
    outer, inner, board = lab.board(), lab.board("dropbear"), lab.board(key=make_key(lab.ssh / "own"))
    (lab.ssh / "config").write_text(f"Include lab.d/*\nHost *\n  User {USER}\n  HostName 127.0.0.1\n")
    (lab.ssh / "lab.d").mkdir()
    (lab.ssh / "lab.d/hosts").write_text(
        f"""Host Gate
              Port {outer.port}  # the way in
            Host pi
              Port={board.port}
              IdentityFile ~/.ssh/own
              ProxyJump Gate,{USER}@127.0.0.1:{inner.port}"""
    )
    lab.enter("b", board, host="pi", port=None, user=None)
    assert verify(suite, board="b") and [part.logins() for part in (outer, inner, board)] == [1, 1, 1]
    assert board.root.exists() and not outer.root.exists() and not inner.root.exists()
    known = lab.ssh / "known_hosts"
    known.write_text(known.read_text().replace(f":{inner.port} ", ":1 "))
    assert f"port {inner.port} is unknown" in refusal(suite)


def test_a_proxy_command(lab, suite):
    board = lab.board()
    (lab.ssh / "config").write_text("Host pi\n  ProxyCommand busybox nc 127.0.0.1 %p\n  HostKeyAlias known\n")
    (lab.ssh / "known_hosts").write_text(f"known {public(board.host_keys[0])}\n")
    lab.enter("b", board, host="pi")
    assert verify(suite, board="b")


@pytest.mark.parametrize(
    ("text", "board", "words"),
    [
        (None, "b", "there is no inventory"),
        ('[a]\nhost = "h"\ntargets = ["generic"]\ntags = ["t"]', "b", "it has a, t"),
        ('[b]\nhost = "h"', "b", "targets is missing"),
        ('[b]\nhost = "h"\ntargets = ["neon"]', "b", "no target 'neon'"),
        ('[b]\nhost = "h"\ntargets = ["armv7-neon"]', "b", "does not list generic"),
        ('[b]\nhost = "me:hunter2@h"\ntargets = ["generic"]', "b", "a name or an address alone"),
        ('[b]\nhost = "h"\ntargets = ["generic"]\npassword = "hunter2"', "b", "unknown key 'password'"),
        *(
            (f"[b]\nhost = '{host}'\ntargets = ['generic']", "b", "a name or an address alone")
            for host in ("-V", "a;b", "$(a)", "`a`", "a*")
        ),
        *((None, f"ssh://{user}@h.invalid", "a plain name") for user in ("-V", "a%20b", "a;b", "$HOME", "a%0Ab")),
        (None, "ssh://me:hunter2@h", "cannot hold a password"),
        ('[b]\nhost = "shh://h"\ntargets = ["generic"]', "b", "no board is reached by shh://; choose from ssh"),
        (None, "ssh://me:hunter2", "write a board's address as"),
    ],
)
def test_bad_inventories_and_addresses(suite, tmp_path, text, board, words):
    if text:
        (tmp_path / "boards.toml").write_text(text)
    with pytest.raises(InputError, match=words) as caught:
        verify(suite, "generic", board=board, boards=tmp_path / "boards.toml")
    assert "hunter2" not in str(caught.value)


def test_paramiko_is_not_imported_without_a_board():
    run(sys.executable, "-c", "import sys, crosskern; crosskern.verify; assert 'paramiko' not in sys.modules")
