# Hard-float ARMv7 Linux. On a host of another kind this takes Debian's cross compiler, unless CMAKE_CXX_COMPILER is set.
if(NOT CMAKE_HOST_SYSTEM_PROCESSOR MATCHES "^(armv7l|armv8l)$")
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR armv7l)
  if(NOT CMAKE_CXX_COMPILER)
    set(CMAKE_C_COMPILER arm-linux-gnueabihf-gcc)
    set(CMAKE_CXX_COMPILER arm-linux-gnueabihf-g++)
  endif()
endif()
