"""The manual's commands run, and its tables match the code."""

import re
import shlex
import shutil
import sys

from tests.project.operator_table import PAGE, with_table
from tests.support.models import ROOT, crosskern, run


def test_the_readme_works(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    readme = (ROOT / "README.md").read_text()
    commands = re.findall(r"^crosskern ([a-z]+ examples.*|[a-z]+ out/.*)", readme, re.MULTILINE)
    assert len(commands) >= 5
    for command in commands:
        crosskern(*shlex.split(command), cwd=tmp_path)
    run(sys.executable, "-c", re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], cwd=tmp_path)
    (tmp_path / "use.c").write_text(re.search(r"```c\n(.*?)```", (ROOT / "docs/project.md").read_text(), re.DOTALL)[1])
    run("cc", "-c", "-Wall", "-Wextra", "-Werror", "-Iout/digits/include", "use.c", cwd=tmp_path)


def test_the_operator_table_is_current():
    assert PAGE.read_text() == with_table(PAGE.read_text()), "run `make format`"
