# Qualcomm's Hexagon, with HVX in 128-byte mode.
#
# By default this takes the Clang of the `ziglang` package, and builds a static library and a runner for Linux.
# With CMAKE_CXX_COMPILER set to the Hexagon SDK's hexagon-clang++, it builds only the static library and assumes no
# operating system; CROSSKERN_HEXAGON_ARCH then names the core.
set(CMAKE_SYSTEM_PROCESSOR hexagon)

# CMake reads this file again for each trial compilation, and by then has split a compiler from its arguments.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CROSSKERN_HEXAGON_COMPILER CROSSKERN_HEXAGON_ARCH)
if(NOT CROSSKERN_HEXAGON_COMPILER)
  set(crosskern_compiler "${CMAKE_CXX_COMPILER}")
  if(NOT crosskern_compiler)
    execute_process(COMMAND python3 -c "import ziglang; print(ziglang.__path__[0])"
                    OUTPUT_VARIABLE crosskern_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_program(CROSSKERN_ZIG NAMES zig python-zig HINTS "${crosskern_package}")
    if(NOT CROSSKERN_ZIG)
      message(FATAL_ERROR "hexagon-hvx needs a compiler. Install one with `pip install ziglang`, for the python3 on "
                          "PATH, or set CMAKE_CXX_COMPILER to the Hexagon SDK's hexagon-clang++.")
    endif()
    set(crosskern_compiler "${CROSSKERN_ZIG}" cc)
  endif()
  set(CROSSKERN_HEXAGON_COMPILER "${crosskern_compiler}" CACHE INTERNAL "")
endif()
set(CMAKE_CXX_COMPILER ${CROSSKERN_HEXAGON_COMPILER})
set(CMAKE_ASM_COMPILER ${CROSSKERN_HEXAGON_COMPILER})

if(CROSSKERN_HEXAGON_COMPILER MATCHES "zig[^/]*;(cc|c\\+\\+)(;|$)")
  set(CMAKE_SYSTEM_NAME Linux)
  # Zig builds a C library for each core and level of optimisation, so every link names the same ones.
  # - The core has no HVX: with it, the library's memcpy would read past the end of its source.
  # - It is V62, whose code later cores run. From V65 a packet may load what it stores, which qemu 7.2 can get wrong.
  set(crosskern_core -target hexagon-linux-musl -mcpu=hexagonv62 -O2)
  list(APPEND CMAKE_CXX_COMPILER ${crosskern_core})
  list(APPEND CMAKE_ASM_COMPILER ${crosskern_core})
  set(CMAKE_CXX_FLAGS_INIT -g0)  # it would spend a fifth of its time on debug information that nobody asked for
  set(CROSSKERN_VECTOR_FLAGS -mcpu=hexagonv62+hvxv62+hvx_length128b)  # it takes no -mhvx
  set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)  # its linker writes no list of dependencies
  if(crosskern_compiler)
    message(STATUS "The first link for Hexagon on a machine builds the C library, which takes over a minute")
  endif()
else()
  set(CMAKE_SYSTEM_NAME Generic)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(CROSSKERN_HEXAGON_ARCH v68 CACHE STRING "The Hexagon core to compile for, from v62")
  # Without small data, the library can also go into a shared object.
  set(CMAKE_CXX_FLAGS_INIT "-m${CROSSKERN_HEXAGON_ARCH} -G0")
  set(CMAKE_ASM_FLAGS_INIT "-m${CROSSKERN_HEXAGON_ARCH} -G0")
endif()
