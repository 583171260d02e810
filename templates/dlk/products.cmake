# Blueoil's three products for one CROSSKERN_TARGET, around the ordinary project in ../model. build.cmake runs this.
cmake_minimum_required(VERSION 3.16)
project(dlk LANGUAGES CXX ASM)

add_subdirectory(../model model EXCLUDE_FROM_ALL)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-fno-exceptions -fno-rtti -Wall -Wextra $<$<NOT:$<CONFIG:Debug>>:-O2>)
link_libraries(m)

add_library(network OBJECT network.cpp)
set(objects $<TARGET_OBJECTS:network> $<TARGET_OBJECTS:dlk_model_objects>)

add_library(static STATIC ${objects})

add_library(dynamic SHARED ${objects})
set_target_properties(dynamic PROPERTIES NO_SONAME ON)  # the file gets another name
target_link_options(dynamic PRIVATE LINKER:--as-needed "-Wl,--version-script=exports.map")
configure_file(exports.map exports.map COPYONLY)

add_executable(executable lm.cpp ${objects})
target_compile_definitions(executable PRIVATE "DLK_LAYERS=\"layers/${CROSSKERN_TARGET}.inc\"")
target_compile_options(executable PRIVATE -fno-fast-math -Wno-psabi)  # the comparison must see NaN
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")  # sanitisers need dynamic linking
  target_link_options(executable PRIVATE -static)
endif()
