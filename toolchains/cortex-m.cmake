# A Cortex-M without an operating system, for the core that the including file names.
#
# By default this takes arm-none-eabi-g++. CMAKE_CXX_COMPILER may name a Clang instead, or Zig's. That compiles, and
# arm-none-eabi-gcc still links the runner, since it has the C library.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR cortex-m)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CROSSKERN_BOARD qemu)  # the runner is for this one
include("${CMAKE_CURRENT_LIST_DIR}/compiler.cmake")
crosskern_find_compiler(arm-none-eabi-g++)

# A target file's flags replace these. Given both, GCC would link the C library of neither.
foreach(crosskern_flag ${CROSSKERN_FLAGS})
  if(crosskern_flag MATCHES "^-m(cpu|arch)=")
    list(FILTER crosskern_core EXCLUDE REGEX "^-m(cpu|fpu)=")
  elseif(crosskern_flag MATCHES "^(-m[a-z-]+=)")
    list(FILTER crosskern_core EXCLUDE REGEX "^${CMAKE_MATCH_1}")
  endif()
endforeach()
set(crosskern_own_core ${CROSSKERN_FLAGS})
list(FILTER crosskern_own_core INCLUDE REGEX "^-m[a-z-]+=")
list(APPEND crosskern_core ${crosskern_own_core})

list(GET CROSSKERN_COMPILER 0 crosskern_program)
get_filename_component(crosskern_name "${crosskern_program}" NAME)
if(crosskern_is_zig OR crosskern_name MATCHES "clang")
  find_program(CROSSKERN_GCC arm-none-eabi-gcc)
  if(crosskern_is_zig)
    crosskern_use_compiler(${crosskern_zig_core} -fno-sanitize=undefined -fshort-enums)
  else()
    crosskern_use_compiler(--target=arm-none-eabi ${crosskern_core} -fshort-enums)
  endif()
  string(APPEND CMAKE_CXX_FLAGS_INIT " -fomit-frame-pointer -fno-unwind-tables")
else()
  string(REGEX REPLACE "[gc]\\+\\+([^/]*)$" "gcc\\1" CROSSKERN_GCC "${crosskern_program}")
  crosskern_use_compiler(${crosskern_core})
endif()

# The C driver links, so that nobody needs a C++ library for this processor.
list(JOIN crosskern_core " " crosskern_core_flags)
set(CMAKE_C_COMPILER "${CROSSKERN_GCC}")  # for a port
set(CMAKE_C_FLAGS_INIT "${crosskern_core_flags} -O1")
set(CMAKE_CXX_LINK_EXECUTABLE
    "\"${CROSSKERN_GCC}\" ${crosskern_core_flags} <LINK_FLAGS> <OBJECTS> -o <TARGET> <LINK_LIBRARIES>")
