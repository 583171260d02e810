# Qualcomm's Hexagon, with HVX in 128-byte mode.
#
# By default this takes the Clang of the `ziglang` package, and builds a static library and a runner for Linux.
# With CMAKE_CXX_COMPILER set to the Hexagon SDK's hexagon-clang++, it builds only the static library and assumes no
# operating system; CROSSKERN_HEXAGON_ARCH then names the core.
set(CMAKE_SYSTEM_PROCESSOR hexagon)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CROSSKERN_HEXAGON_ARCH)
include("${CMAKE_CURRENT_LIST_DIR}/compiler.cmake")
crosskern_find_compiler(zig)

if(crosskern_is_zig)
  set(CMAKE_SYSTEM_NAME Linux)
  # Zig builds a C library for each core and level of optimisation, so every link names the same ones.
  # - The core has no HVX: with it, the library's memcpy would read past the end of its source.
  # - It is V62, whose code later cores run. From V65 a packet may load what it stores, which qemu 7.2 can get wrong.
  crosskern_use_compiler(-target hexagon-linux-musl -mcpu=hexagonv62 -O2)
  set(CROSSKERN_PROCESSOR_FLAGS -mcpu=hexagonv62+hvxv62+hvx_length128b)  # it takes no -mhvx
else()
  crosskern_use_compiler()
  set(CMAKE_SYSTEM_NAME Generic)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(CROSSKERN_HEXAGON_ARCH v68 CACHE STRING "The Hexagon core to compile for, from v62")
  # Without small data, the library can also go into a shared object.
  set(CMAKE_CXX_FLAGS_INIT "-m${CROSSKERN_HEXAGON_ARCH} -G0")
  set(CMAKE_ASM_FLAGS_INIT "-m${CROSSKERN_HEXAGON_ARCH} -G0")
endif()
