"""The package works away from the checkout, and set-up copes with a machine that it may not change."""

import os
import shutil
import sys

import pytest

from tests.support.models import ROOT, run


@pytest.fixture
def checkout(tmp_path):
    """The working tree as a repository of its own."""
    copy = tmp_path / "checkout"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm copy"):
        run("git", *command.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_package_does_the_main_job(kind, checkout, tmp_path):
    source = f"git+file://{checkout}"
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
        (source,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    for name in run("git", "ls-files", "-z", "codegen", "templates", "toolchains", cwd=checkout).split("\0")[:-1]:
        installed = tmp_path / "site/crosskern" / name.removeprefix("codegen/crosskern/")
        assert installed.is_file(), f"setup.cfg leaves out {name}"
    shutil.move(checkout / "examples", tmp_path)
    shutil.rmtree(checkout)
    # With -S the dependencies are found, but not the editable install.
    paths = os.pathsep.join([str(tmp_path / "site"), *(path for path in sys.path if path.endswith("-packages"))])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}}
    work = ["examples/digits_int8", "-t", "all"] if kind == "wheel" else ["examples"]
    assert " 0 failed" in run(sys.executable, "-S", "-m", "crosskern", "verify", *work, **options)
    assert (tmp_path / "site/bin/crosskern").exists()


def test_the_install_script_says_what_it_left_out(tmp_path):
    for name in ("c++", "uname", "id", "grep"):
        (tmp_path / name).symlink_to(shutil.which(name))
    output = run("/bin/sh", ROOT / "toolchains/install.sh", env={"PATH": str(tmp_path)}, status=3)
    assert "Left out" in output and "qemu-user g++-arm-linux-gnueabihf" in output
