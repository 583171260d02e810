"""One CMake toolchain file per target, and the script that installs the compilers."""
