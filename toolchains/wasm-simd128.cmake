# WebAssembly with 128-bit SIMD, for WASI. By default this takes the Clang of the `ziglang` package.
set(CMAKE_SYSTEM_NAME Generic)  # CMake knows WASI only from 3.31 on
set(CMAKE_SYSTEM_PROCESSOR wasm32)
set(WASI ON)
include("${CMAKE_CURRENT_LIST_DIR}/compiler.cmake")
crosskern_find_compiler(zig)

if(crosskern_is_zig)
  crosskern_use_compiler(-target wasm32-wasi -O2)
  list(GET CROSSKERN_COMPILER 0 crosskern_zig)
  foreach(language CXX ASM)  # GNU's ar cannot index WebAssembly
    set(CMAKE_${language}_CREATE_STATIC_LIBRARY "\"${crosskern_zig}\" ar rcs <TARGET> <OBJECTS>")
  endforeach()
else()
  crosskern_use_compiler()
endif()
