# The Cortex-M55, with Helium for integers and floats.
set(crosskern_core -mthumb -mcpu=cortex-m55 -mfloat-abi=hard)
set(crosskern_zig_core -target thumb-freestanding-eabihf -mcpu=cortex_m55+mve_fp+fp_armv8d16)
include("${CMAKE_CURRENT_LIST_DIR}/cortex-m.cmake")
