"""The keys of an SSH board in boards.toml."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated

from pydantic import Field

from crosskern.boards.board import Keys
from crosskern.errors import InputError

# An SSH config can put both names into a shell's command, so they hold nothing that a shell or a program acts on.
_HOST = re.compile(r"[\w:][\w.:%+=^-]*")
_USER = re.compile(r"[\w.][\w.:%+=^@/#,-]*")


class SshKeys(Keys):
    identity_file: str | None = None
    known_hosts: str | None = None
    launcher: str = ""
    max_size_mb: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 256

    def checked(self, origin: str, folder: Path) -> "SshKeys":
        if not _HOST.fullmatch(self.host):
            raise InputError(
                f"{origin}: its host must be a name or an address alone; user and port are keys of their own"
            )
        if self.user and not _USER.fullmatch(self.user):
            raise InputError(f"{origin}: its user must be a plain name; set any other with User in your SSH config")
        if any(char in text for text in (self.workdir, self.launcher) for char in "\0\n"):
            raise InputError(f"{origin}: its workdir and launcher must each be one line")
        if space := re.search(r"[^\S \t]", self.launcher):
            raise InputError(
                f"{origin}: its launcher has {space[0]!a}, which a shell takes for no space; type it again"
            )
        try:
            shlex.split(self.launcher)
        except ValueError as error:
            raise InputError(f"{origin}: its launcher is not a command ({error})") from None
        # `~` stays, for the machine that connects to expand.
        files = {key: getattr(self, key) for key in ("identity_file", "known_hosts") if getattr(self, key)}
        anchored = {
            key: file if file.startswith("~") else os.fspath(folder.absolute() / file) for key, file in files.items()
        }
        return self.model_copy(update=anchored)
