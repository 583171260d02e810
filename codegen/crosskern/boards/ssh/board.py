"""The `Board` that is reached over SSH. Its methods import the rest of this folder, since paramiko is slow to load."""

from contextlib import closing
from typing import TYPE_CHECKING

from crosskern.boards.board import Board, Status
from crosskern.boards.ssh.keys import SshKeys
from crosskern.errors import BoardFailure
from crosskern.runners.channel import Channel, Program

if TYPE_CHECKING:
    from crosskern.boards.ssh.connection import Connection


class SshBoard(Board):
    keys_type = SshKeys
    keys: SshKeys
    _connection: "Connection | None" = None  # kept while the board is busy, to spare sshd a login for each attempt

    def status(self) -> Status:
        from crosskern.boards.ssh.connection import Connection
        from crosskern.boards.ssh.store import free_bytes

        with closing(Connection(self.keys)) as connection:
            facts = connection.run("describe").facts
        return Status(facts["machine"], frozenset(facts["features"].split()), free_bytes(facts), facts.get("holder"))

    def open(self, program: Program, timeout: float) -> Channel:
        from crosskern.boards.ssh.connection import Connection
        from crosskern.boards.ssh.deploy import deploy
        from crosskern.boards.ssh.hold import BoardLock
        from crosskern.boards.ssh.remote import Remote

        self._connection = self._connection or Connection(self.keys)
        hold = BoardLock(self._connection)
        try:
            deployed = deploy(hold, program)
            channel = Remote(self.name, hold, deployed.command, timeout)
        except BoardFailure:
            hold.release()
            raise
        self._connection, self.is_emulated = None, deployed.is_emulated  # the connection is the channel's now
        return channel

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
