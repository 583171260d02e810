# x86-64 Linux. On a host of another kind this takes Debian's cross compiler, unless CMAKE_CXX_COMPILER is set.
if(NOT CMAKE_HOST_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR x86_64)
  if(NOT CMAKE_CXX_COMPILER)
    set(CMAKE_C_COMPILER x86_64-linux-gnu-gcc)
    set(CMAKE_CXX_COMPILER x86_64-linux-gnu-g++)
  endif()
endif()
