# The Cortex-M4, with its DSP instructions and its floating-point unit.
set(crosskern_core -mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16)
set(crosskern_zig_core -target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp)
include("${CMAKE_CURRENT_LIST_DIR}/cortex-m.cmake")
