"""A stand-in for CANN, for the launcher of `ascend-910b`."""

import shutil
from pathlib import Path

from tests.support.models import run

_STAND_IN = Path(__file__).with_name("ascend_device")


def install_stand_in(folder):
    """Lays the stand-in out as CANN is. It needs STAND_IN_KERNELS: see runtime.cpp."""
    shutil.copytree(_STAND_IN / "include", folder / "include")
    for name in ("bin", "lib64"):
        (folder / name).mkdir()
    shutil.copy(_STAND_IN / "hivmc", folder / "bin")
    library = folder / "lib64/libascendcl.so"
    run(
        "c++", "-std=c++17", "-shared", "-fPIC", f"-I{folder}/include", _STAND_IN / "runtime.cpp", "-o", library, "-ldl"
    )
    (folder / "lib64/libruntime.so").symlink_to(library)
    return folder
