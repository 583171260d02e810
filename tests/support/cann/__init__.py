"""A stand-in for CANN: its folders, headers and C interface, with about forty operators that compute on the CPU.

It is stricter than CANN. Its device addresses cannot be read on the host, and a kernel runs only when its stream is
synchronised. It logs each launch, and each breach of the protocol or leak.
"""

import re
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
VENDOR = "vendors/planted"


def _compile(source, library, *needed):
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{HERE / 'include'}"]
    subprocess.run(["g++", *flags, HERE / source, *needed, "-o", library], check=True)


def install(home):
    """Builds it, with a custom package in `home / VENDOR` that is not in use until something names it."""
    _compile("runtime.cpp", runtime := home / "lib64/libascendcl.so")
    (home / "lib64/libnnopbase.so").symlink_to(runtime)
    _compile("operators.cpp", home / "lib64/libopapi_nn.so", runtime)
    shutil.copytree(HERE / "include", home / "include")
    _compile("custom.cpp", home / VENDOR / "op_api/lib/libcust_opapi.so", runtime)
    shutil.copytree(HERE / "custom", home / VENDOR / "op_api/include")
    return home


def cann_environment(home, log, devices=1, is_planted=False):
    """The variables to add for a child process."""
    variables = {"ASCEND_HOME_PATH": home, "STAND_IN_LOG": log, "STAND_IN_DEVICES": devices, "ASCEND_OPP_PATH": ""}
    variables["ASCEND_CUSTOM_OPP_PATH"] = home / VENDOR if is_planted else ""
    return {name: str(value) for name, value in variables.items()}


def fault_lengths():
    """For each planted fault, the length of the vector that brings it about."""
    names = re.findall(r"^  k(\w+)", re.search(r"enum Fault \{.*?\}", (HERE / "custom.cpp").read_text(), re.S)[0], re.M)
    return {name: length for length, name in enumerate(names, 16)}
