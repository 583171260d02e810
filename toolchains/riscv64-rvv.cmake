# 64-bit RISC-V Linux with the vector extension 1.0. By default this takes the Clang of the `ziglang` package.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR riscv64)
include("${CMAKE_CURRENT_LIST_DIR}/compiler.cmake")
crosskern_find_compiler(zig)

if(crosskern_is_zig)
  crosskern_use_compiler(-target riscv64-linux-musl -O2)
  set(CROSSKERN_PROCESSOR_FLAGS -mcpu=baseline_rv64+v -fno-vectorize -fno-slp-vectorize)  # it takes no -march
else()
  crosskern_use_compiler()
endif()
