"""Runs `crosskern bench` with the peers held to AVX2, as `x86-avx2` is. They have no switch for that."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from crosskern.cli import main

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "avx2_only.so")
        subprocess.run(
            ["c++", "-O2", "-shared", "-fPIC", Path(__file__).with_suffix(".cpp"), "-o", library], check=True
        )
        hide = ctypes.CDLL(str(library)).hide_wider_vectors
    hide.restype = ctypes.c_bool
    if not hide():
        sys.exit("this machine cannot hide processor features from a process; use `crosskern bench` as it is")
    print("AVX-512 and VNNI are hidden from the peers in this run.")
    sys.argv.insert(1, "bench")
    main()
