# Takes one kernel through the 910B pipeline of Huawei's compiler, as a script of the build.
#
# It leaves the pipeline's result in `lowered.mlir`. `kernel.o` is the device binary with CANN, and without it the
# kernel's source compiled for the CPU.
file(REMOVE_RECURSE "${folder}")
file(MAKE_DIRECTORY "${folder}")

function(refuse reason)
  file(REMOVE "${folder}/kernel.o")
  message(FATAL_ERROR "${source} ${reason}\n${log}")
endfunction()

# The compiler's last stage is CANN's hivmc, which it looks for on PATH. It saves that stage's input.
if(cann)
  get_filename_component(tools "${hivmc}" DIRECTORY)
  set(ENV{PATH} "${tools}:$ENV{PATH}")
else()
  set(ENV{PATH} "${folder}")
endif()
execute_process(
    COMMAND "${compiler}" "${source}" --target=${soc} --enable-hfusion-compile=true --enable-triton-kernel-compile=true
            --enable-hivm-compile=true "--save-temps=${folder}" -o "${folder}/kernel"
    WORKING_DIRECTORY "${folder}" RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT cann)
  string(REGEX REPLACE "[^\n]*(find hivmc|hivmc --version|hivmc version|External hivmc)[^\n]*\n" "" log "${log}")
endif()
string(REPLACE "error: External hivmc run fails" "" others "${log}")
if(NOT EXISTS "${folder}/module.hivm.opt.mlir" OR others MATCHES "error:" OR NOT status MATCHES "^[01]$")
  refuse("was refused by Huawei's compiler.")
endif()

# The launcher starts one kind of core, and gives it no workspace.
file(READ "${folder}/module.hivm.opt.mlir" lowered)
set(other_core_of_cube "AIV|MIX")
set(other_core_of_vector "AIC|MIX")
if(lowered MATCHES "func_core_type<(${other_core_of_${unit}})>|infer_workspace_shape_function")
  refuse("does not fit the ${unit} unit alone.")
endif()

if(cann)
  if(status OR NOT EXISTS "${folder}/kernel.o")
    refuse("got no device binary from CANN.")
  endif()
else()
  execute_process(
      COMMAND "${opt}" "${source}" --llvm-request-c-wrappers --convert-elementwise-to-linalg
              --empty-tensor-to-alloc-tensor --one-shot-bufferize=allow-return-allocs-from-loops
              --buffer-deallocation-pipeline --convert-bufferization-to-memref --convert-linalg-to-loops
              --expand-strided-metadata --lower-affine --convert-scf-to-cf --arith-expand --convert-math-to-libm
              --convert-to-llvm --reconcile-unrealized-casts
      COMMAND "${translate}" --mlir-to-llvmir
      COMMAND "${llc}" -O1 --relocation-model=pic --filetype=obj -o "${folder}/kernel.o"
      RESULTS_VARIABLE statuses ERROR_VARIABLE log)
  if(NOT statuses STREQUAL "0;0;0")
    refuse("could not be lowered to the CPU.")
  endif()
endif()
file(RENAME "${folder}/module.hivm.opt.mlir" "${folder}/lowered.mlir")
