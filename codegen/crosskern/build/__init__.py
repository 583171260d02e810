"""Projects to binaries: the toolchains of this machine, CMake, and the build cache."""
