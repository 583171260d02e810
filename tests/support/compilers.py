"""The real compiler behind a script, to count its runs or to plant a fault in what it compiles."""

import shlex


def wrap_compiler(folder, monkeypatch, edit=""):
    """`edit` is a sed script for model.cpp. Returns the file that gets a line each time that is compiled."""
    script, log = folder / "wrapped-c++", folder / "compiled.log"
    script.write_text(
        f"""#!/bin/sh
for argument; do
  case $argument in */model.cpp) echo >>{shlex.quote(str(log))}; sed -i {shlex.quote(edit)} "$argument" ;; esac
done
exec c++ "$@"
"""
    )
    script.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CXX", str(script))
    return log


def before_each_run(statement):
    return f"s|^  for (int step = first;|  {statement}\\n&|"
