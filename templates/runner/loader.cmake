# The CMakeLists.txt of the loader, which serves a prebuilt shared library as the runner serves its own model.
cmake_minimum_required(VERSION 3.16)
project(loader LANGUAGES CXX)

add_executable(loader_runner loader.cpp)
target_compile_features(loader_runner PRIVATE cxx_std_17)
target_compile_options(loader_runner PRIVATE -O1 -fno-exceptions -fno-rtti -Wall -Wextra)
target_link_libraries(loader_runner PRIVATE ${CMAKE_DL_LIBS})
target_link_options(loader_runner PRIVATE LINKER:--as-needed)
