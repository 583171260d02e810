# ARMv6-M: the Cortex-M0 and M0+. Every later core runs this code too.
set(crosskern_core -mthumb -mcpu=cortex-m0)
set(crosskern_zig_core -target thumb-freestanding-eabi -mcpu=cortex_m0)
include("${CMAKE_CURRENT_LIST_DIR}/cortex-m.cmake")
