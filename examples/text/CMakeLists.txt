cmake_minimum_required(VERSION 3.16)
project(generate C CXX ASM)

set(MODEL "" CACHE PATH "The project of a language model, generated with --name lm")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_subdirectory("${MODEL}" lm)

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE lm::lm)
