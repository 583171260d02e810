# What the toolchain files of Zig's and of bare-metal targets share.

# CMake reads a toolchain file again for each trial compilation, and by then has split a compiler from its arguments.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CROSSKERN_COMPILER)

# Sets CROSSKERN_COMPILER to the user's CMAKE_CXX_COMPILER, or else to the default. `zig` is the `ziglang` package's.
macro(crosskern_find_compiler default)
  if(NOT CROSSKERN_COMPILER)
    if(CMAKE_CXX_COMPILER)
      set(crosskern_found "${CMAKE_CXX_COMPILER}")
    elseif("${default}" STREQUAL "zig")
      execute_process(COMMAND python3 -c "import ziglang; print(ziglang.__path__[0])"
                      OUTPUT_VARIABLE crosskern_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      find_program(CROSSKERN_ZIG NAMES zig python-zig HINTS "${crosskern_package}")
      if(NOT CROSSKERN_ZIG)
        message(FATAL_ERROR "This target needs a compiler. Install one with `pip install ziglang`, for the python3 on "
                            "PATH, or set CMAKE_CXX_COMPILER to your own.")
      endif()
      set(crosskern_found "${CROSSKERN_ZIG}" cc)
      message(STATUS "Zig builds a target's C library at its first link on a machine, which takes about a minute")
    else()
      set(crosskern_found "${default}")
    endif()
    set(CROSSKERN_COMPILER "${crosskern_found}" CACHE INTERNAL "")
  endif()
  set(crosskern_is_zig OFF)
  if(CROSSKERN_COMPILER MATCHES "zig[^/]*;(cc|c\\+\\+)(;|$)")
    set(crosskern_is_zig ON)
    set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)  # its linker writes no list of dependencies
    set(CMAKE_CXX_FLAGS_INIT -g0)  # it would spend a fifth of its time on debug information that nobody asked for
  endif()
endmacro()

# Compiles with CROSSKERN_COMPILER and these arguments. CMake takes such a list in one variable only from 3.19 on.
macro(crosskern_use_compiler)
  foreach(language CXX ASM)
    set(crosskern_words ${CROSSKERN_COMPILER} ${ARGN})
    if(CMAKE_VERSION VERSION_LESS 3.19)
      list(POP_FRONT crosskern_words CMAKE_${language}_COMPILER)
      list(JOIN crosskern_words " " CMAKE_${language}_COMPILER_ARG1)
    else()
      set(CMAKE_${language}_COMPILER ${crosskern_words})
    endif()
  endforeach()
endmacro()
