"""Fetches an AArch64 Python with the peers' wheels, and describes an emulated core to it."""

import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.instructions.counter import Core

_DEBS = "python3-minimal", "libpython3-stdlib", "libstdc++6"
_WHEELS = "ai-edge-litert", "onnxruntime", "numpy"


def fetch(parent: Path) -> Path:
    """Returns a folder under `parent` that has Debian's Python, and in `wheels` the releases that this Python has."""
    pins = [f"{name}=={metadata.version(name)}" for name in _WHEELS]
    if (root := parent / "_".join(pins).replace("==", "-")).exists():
        return root
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        staged = Path(folder, "root")
        for deb in _download_debs(Path(folder)):
            subprocess.run(["dpkg", "-x", deb, staged], check=True)
        python = (staged / "usr/bin/python3").resolve().name.removeprefix("python")
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"
        platforms = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 37)]
        choice = "--only-binary=:all:", f"--python-version={python}", *platforms
        subprocess.run([*pip, *choice, "--target", staged / "wheels", *pins], check=True)
        staged.rename(root)
    return root


def _download_debs(folder: Path) -> list[Path]:
    """With lists, a cache and an empty status file of its own, apt changes nothing on the system and needs no root."""
    folder.chmod(0o755)  # under root, apt downloads as a user of its own
    for name in ("lists", "archives"):
        (folder / name / "partial").mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "Debug::NoLocking": "true",
    }
    # The system's own settings can have hooks that clean its cache, or tell its services of an update.
    hooks = folder / "apt.conf"
    hooks.write_text("#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n")
    apt = ["apt-get", "-qq", "-c", str(hooks), *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *_DEBS], check=True)
    return sorted(folder.glob("archives/*.deb"))


def make_prefix(root: Path, core: Core, prefix: Path) -> None:
    """Makes a folder for qemu's -L, whose files hide the host's: the libraries, and a machine with one such core."""
    fields = {
        "processor": 0,
        "Features": core.features,
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": "0x0",
        "CPU part": hex(core.part),
        "CPU revision": 0,
    }
    files = {f"sys/devices/system/cpu/{name}": "0\n" for name in ("possible", "present", "online")}
    files["proc/cpuinfo"] = "".join(f"{key}\t: {value}\n" for key, value in fields.items()) + "\n"
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)
    for name in ("lib", "usr"):
        (prefix / name).symlink_to(root / name)
