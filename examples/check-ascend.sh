#!/bin/sh
# Checks an Ascend device in three ways: CANN's operators through PyTorch, direct ACLNN calls, and generated kernels.
# The reports go into the folder that is given, or else into out/ascend.
examples=$(dirname "$0") out=${1:-out/ascend} worst=0

# Without it, the kernels would run on the CPU.
if [ -z "${ASCEND_HOME_PATH:-}" ]; then
  echo "error: ASCEND_HOME_PATH is not set; source CANN's set_env.sh first" >&2
  exit 3
fi

part() {
  name=$1 && shift
  crosskern "$@" --junit "$out/$name.xml" --html "$out/$name.html"
  status=$?
  summary="${summary:+$summary, }$name exited with $status"
  # As in each command, a failure (1) outranks bad input (2), and that a faulty machine (3).
  if [ "$status" -ne 0 ] && { [ "$worst" -eq 0 ] || [ "$status" -lt "$worst" ]; }; then worst=$status; fi
}

summary=
part operators ops "$examples/operators/cann.csv" -t torch:npu -o "$out/operators.csv"
part aclnn ops "$examples/operators/aclnn.csv" -t aclnn -o "$out/aclnn.csv"
part kernels verify "$examples/digits_cnn" "$examples/digits_int8" -t ascend-910b --require-offload 95
echo "Ascend: $summary"
exit "$worst"
