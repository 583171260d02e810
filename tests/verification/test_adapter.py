"""`verify --adapter`: other generators' code, as static libraries that the tests compile."""

import json
import shutil
import sys
from contextlib import closing

import numpy as np
import pytest

from crosskern import InputError, verify
from crosskern.build.host import runs_natively
from crosskern.targets import TARGETS
from tests.support.adapters import CALLING, DOUBLING, archive, doubling_code, write
from tests.support.firmware import FIRMWARE, SerialBoard, target_file
from tests.support.models import RAMP, ROOT, crosskern, doubling_suite, run, run_module, save_case
from tests.support.slow import slow

M4 = TARGETS["cortex-m4"]


def on(*quick):
    """These targets, and in the slow tests one more of each other kind."""
    kinds = "generic armv7-neon aarch64-neon hexagon-hvx riscv64-rvv wasm-simd128 cortex-m0 cortex-m4 cortex-m55"
    names = [name if name in quick else pytest.param(name, marks=slow) for name in kinds.split()]
    return pytest.mark.parametrize("target", names, indirect=True)


def only_on(name):
    return pytest.mark.parametrize("target", [name], indirect=True)


@pytest.fixture
def suite(tmp_path):
    """It has no model."""
    save_case(tmp_path / "suite/case0", [RAMP], [2 * RAMP])
    save_case(tmp_path / "suite/case1", [-RAMP], [-2 * RAMP])
    return tmp_path / "suite"


@pytest.fixture
def adapter(tmp_path):
    return write(tmp_path / "adapter.c", CALLING)


# The first input chooses the fault, so that one build has them all.
FAULTY = r"""
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static float left_over;

int net(const float* x, float* y) {
  const int fault = x[0];
  float* volatile copy = malloc(6 * sizeof *copy);
  printf("fault %d\n", fault);
  if (write(1, "raw\n", 4) != 4) return 1;
  for (int i = 0; i < 6; i++) copy[i] = tanhf(x[i]);
  for (int i = 0; i < (fault == 1 ? 5 : 6); i++) y[i] = copy[i];
  free(copy);
  if (fault == 2) y[6] = 1;
  if (fault == 3) ((float*)x)[5] = 0;
  if (fault == 4) __builtin_trap();
  while (fault == 5) __asm__ volatile("");
  if (fault == 7) y[1] += left_over++;
  if (fault == 8) y[1] *= 1.01f;
  assert(fault != 9);
  return fault == 6 ? -17 : 0;
}
"""
FAULTS = {
    "none": "",
    "unwritten": "",
    "overrun": "crashed",
    "input": "wrote to its input '0'",
    "trap": "crashed",
    "hang": "no answer in",
    "status": "crosskern_run returned -17",
    "leak": "keeps something from one run to the next",
    "wrong": "",
    "assertion": "crashed",
}


@on("generic", "cortex-m4", "wasm-simd128")
def test_every_fault_fails_and_printing_does_no_harm(tmp_path, target):
    for n, name in enumerate((*FAULTS, "none_again")):
        x = np.array([n % len(FAULTS), 0.5, -1, 2, 0.25, 1], np.float32)
        save_case(tmp_path / f"suite/{n}_{name}", [x], [np.tanh(x)])
    text = CALLING.replace("void net", "int net").replace("{ net", "{ return net")
    code = {"library": archive(tmp_path / "net.a", FAULTY, target), "adapter": write(tmp_path / "a.c", text)}
    results = {r.case.partition("_")[2]: r for r in verify(tmp_path / "suite", target.name, timeout=2, **code)}
    assert results.pop("none_again").passed
    for name, words in FAULTS.items():
        result = results[name]
        assert result.exit_status == (name != "none") and words in result.message, name
    assert results["wrong"].message == results["unwritten"].message == ""
    assert "fault 6" in results["status"].log
    assert "fault != 9" in results["assertion"].message + results["assertion"].log


KERNELS = """
#include <stdio.h>
float scale();
struct Layer { virtual float apply(float) const = 0; virtual ~Layer() {} };
struct Scaling : Layer {
  Scaling() : by(scale()) { puts("constructed"); }
  float apply(float x) const override { return by * x; }
  float by;
};
static Layer* const layer = new Scaling;
float factor() { return 2; }
void net(const float* x, float* y) {
  static Scaling* const second = new Scaling;
  for (int i = 0; i < 6; i++) y[i] = second->apply(layer->apply(x[i])) / 2;
}
"""
CXX_ADAPTER = """
void net(const float*, float*);
static int setups;
int crosskern_setup() { return setups++; }
int crosskern_run(const void* const* inputs, void* const* outputs) {
  static_assert(CROSSKERN_INPUT_0_SIZE == 6 * sizeof(crosskern_input_0_type) && CROSSKERN_OUTPUT_0_DIM_1 == 3);
  net(static_cast<const float*>(inputs[0]), static_cast<crosskern_output_0_type*>(outputs[0]));
  return setups != 1;
}
"""


@on("generic", "cortex-m4")
def test_cxx_with_constructors_in_archives_that_need_each_other(suite, tmp_path, target):
    options = {"target": target, "language": "c++"}
    if target.is_microcontroller:
        options["flags"] = (*target.flags, "-fno-exceptions", "-fno-rtti")
    first = archive(tmp_path / "first.a", "float factor();\nfloat scale() { return factor(); }", **options)
    second = archive(tmp_path / "second.a", KERNELS, **options)
    results = verify(suite, target.name, library=[first, second], adapter=write(tmp_path / "a.cc", CXX_ADAPTER))
    assert [r.outcome for r in results] == ["passed"] * 2, results[0].message


def test_a_change_to_any_file_is_built_again(suite, tmp_path):
    code = doubling_code(tmp_path / "a b")
    assert verify(suite, "generic", **code)
    archive(code["library"], DOUBLING.replace("2 *", "3 *"))
    assert verify(suite, "generic", **code).exit_status == 1
    archive(code["library"])
    header = write(tmp_path / "a b/include/types.h", "#error changed")
    assert f"{header.parent}/net/../types.h:1:2: error: #error changed" in verify(suite, "generic", **code)[0].message


SUMMING = """
static float sums[6];
int crosskern_run(const void* const* inputs, void* const* outputs) {
  for (int i = 0; i < 6; i++) ((float*)outputs[0])[i] = sums[i] += ((const float*)inputs[0])[i];
  return 0;
}
#ifdef CLEARED
int crosskern_reset(void) {
  for (int i = 0; i < CLEARED; i++) sums[i] = 0;
  return 0;
}
#endif
"""


@pytest.mark.parametrize(
    ("target", "flags", "status"),
    [("generic", "-DCLEARED=6", 0), ("generic", "-D CLEARED=5", 1), ("generic", "", 0), ("cortex-m4", "", 0)],
    indirect=["target"],
)
def test_each_sequence_starts_afresh(flags, status, tmp_path, target):
    for n in (1, 2):
        steps = np.stack([RAMP * n + step for step in range(5)])
        save_case(tmp_path / f"suite/case{n}", [steps], [steps.cumsum(axis=0)])
    write(tmp_path / "suite/suite.toml", "sequences = true")
    code = {"adapter": write(tmp_path / "a.c", SUMMING), "adapter_flags": flags}
    results = verify(tmp_path / "suite", target.name, max_instructions=1000, **code)
    assert [r.exit_status for r in results] == [status] * 2 and results[0].sequence


def test_code_that_is_right_only_once_fails_a_single_case(tmp_path):
    save_case(tmp_path / "suite/case0", [RAMP], [RAMP])
    (result,) = verify(tmp_path / "suite", "generic", adapter=write(tmp_path / "a.c", SUMMING), adapter_flags="")
    assert result.exit_status == 1 and "keeps something" in result.message


HUNGRY = """
#include <stdlib.h>
static const char table[50000] = {1};
static volatile char variables[20000];
void net(const float* x, float* y) {
  volatile char frame[100000];
  char* volatile heap = malloc(300000);
  frame[0] = variables[0] = heap[0] = table[(int)x[3]];
  __asm__ volatile("movw r0, #10000\\n 1: subs r0, #1\\n bne 1b" : : : "r0", "cc");
  for (int i = 0; i < 6; i++) y[i] = 2 * x[i];
  free(heap);
}
"""


@only_on("cortex-m4")
def test_budgets_are_measured_on_a_microcontroller(suite, adapter, tmp_path, target):
    code = {"library": archive(tmp_path / "net.a", HUNGRY, target), "adapter": adapter}
    limits = {"max_arena": 430_000, "max_size": 56_000, "max_instructions": 21_000}
    result = verify(suite, **code, **limits)[0]
    assert result.passed and result.target == "cortex-m4"
    spent = {one.name: one.value for one in result.budget}
    assert spent["max_arena"] >= 420_000 and spent["max_size"] >= 50_000 and spent["max_instructions"] >= 20_000
    assert 100_000 <= result.sizes.stack < 100_500
    for name, value in spent.items():
        assert verify(suite, **code, **{name: value - 100}).exit_status == 1


def test_elsewhere_only_the_variables_are_known(suite, adapter, tmp_path):
    text = "volatile char variables[9000];\n" + DOUBLING.replace("2 *", "variables[0] + 2 *")
    code = {"library": archive(tmp_path / "net.a", text), "adapter": adapter}
    unjudged, over = (verify(suite, "generic", max_arena=limit, **code)[0] for limit in (10_000, 8000))
    assert unjudged.passed and unjudged.budget[0].value is None and "heap and stack" in unjudged.budget[0].reason
    assert over.exit_status == 1 and over.budget[0].is_over


def test_a_model_names_the_tensors_and_decides_their_types(tmp_path):
    suite, code = doubling_suite(tmp_path / "suite"), doubling_code(tmp_path)
    save_case(suite / "doubles", [RAMP.astype(float)], [2 * RAMP.astype(float)])
    save_case(suite / "integers", [RAMP.astype(np.int32)], [2 * RAMP])
    results = verify(suite, "generic", **code)
    assert [r.exit_status for r in results] == [0, 0, 2] and results[0].outputs[0].name == "y"
    assert "the input 'x' is float32[2, 3], but the case has int32" in results[2].message


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ('_Static_assert(CROSSKERN_INPUT_0_SIZE == 1, "no");', 2, "adapter.c:1:1: error: static assertion failed"),
        ('#include "absent.h"', 2, "name its folder"),
        ("int run(void) { return 0; }", 2, "does not define `int crosskern_run("),
        (CALLING, 2, "nothing defines net for generic; add its library"),
        (f"{DOUBLING}{CALLING}int crosskern_setup(void) {{ return 3; }}", 1, "crosskern_setup returned 3"),
        pytest.param(f"{DOUBLING}{CALLING}int crosskern_reset(void) {{ for (;;); }}", 1, "no answer", marks=slow),
    ],
    ids=["assertion", "header", "no run", "symbol", "setup", "reset"],
)
def test_a_bad_adapter(text, status, words, suite, adapter):
    result = verify(suite, "generic", adapter=write(adapter, text), timeout=2)[0]
    assert result.exit_status == status and words in result.message


@only_on("cortex-m4")
def test_bad_arguments_are_refused_before_any_build(suite, adapter, tmp_path, target):
    def refusal(name=None, **values):
        with pytest.raises(InputError) as caught:
            verify(suite, name, **{"adapter": adapter} | values)
        return str(caught.value)

    host, m4 = archive(tmp_path / "host.a"), archive(tmp_path / "m4.a", target=M4)
    soft = archive(tmp_path / "soft.a", target=M4, flags=["-mcpu=cortex-m4", "-mfloat-abi=softfp"])
    (tmp_path / "cut.a").write_bytes(m4.read_bytes()[:-100])
    run("ar", "rcsT", tmp_path / "thin.a", tmp_path / "host.o")
    assert "add --adapter" in refusal(library=host, adapter=None)
    assert "cannot run on cortex-m0; choose -t cortex-m4" in refusal("cortex-m0", library=m4)
    assert "cannot run on generic" in refusal("generic", library=m4)
    assert "cannot run on cortex-m4" in refusal("cortex-m4", library=host)
    assert "has the soft-float ABI" in refusal(library=soft)
    assert "build them all for one processor" in refusal(library=[host, m4])
    assert "truncated or damaged" in refusal(library=tmp_path / "cut.a")
    assert "thin archive" in refusal(library=tmp_path / "thin.a")
    assert "no ELF or WebAssembly objects" in refusal(library=adapter)
    assert "give a static library" in refusal(library=sys.executable)
    assert "cannot read" in refusal(adapter=tmp_path / "absent.c")
    assert "neither C nor C++" in refusal(adapter=host)
    assert "is not a folder" in refusal(adapter_flags="-I absent")
    assert "does not take -L." in refusal(adapter_flags="-L.")
    assert "is for --adapter" in refusal(adapter=None, adapter_flags="-O1")
    assert "already built" in refusal(winograd=False)
    assert "is a runtime" in refusal("onnxruntime")


@only_on("cortex-m4")
def test_a_serial_board(suite, tmp_path, target):
    with closing(SerialBoard(tmp_path)) as board:
        file = target_file(tmp_path / "port", flash=board.flash, serial=board.port)
        text = "static float by;\n__attribute__((constructor)) static void start(void) { by = 2; }\n"
        code = doubling_code(tmp_path, target)
        archive(code["library"], text + DOUBLING.replace("2 *", "by *"), target)
        results = verify(suite, target_file=file, **code)
    assert [(r.outcome, r.board) for r in results] == [("passed", board.port)] * 2, results[0].log


@slow
@only_on("cortex-m4")
def test_the_users_own_targets(suite, adapter, tmp_path, target):
    soft = archive(tmp_path / "soft.a", target=M4, flags=["-mcpu=cortex-m4", "-mfloat-abi=softfp"])
    file = write(tmp_path / "targets.toml", '[soft]\nbase = "cortex-m4"\nflags = "-mfloat-abi=softfp"')
    assert verify(suite, library=soft, adapter=adapter, target_file=file)
    hard = archive(tmp_path / "hard.a", HUNGRY.replace("50000", "5").replace("20000", "2"), M4)
    assert "another float ABI" in verify(suite, library=hard, adapter=adapter, target_file=file)[0].message
    result = verify(suite, library=hard, adapter=adapter, target_file=FIRMWARE / "targets.toml")[0]
    assert result.exit_status == 2 and "define _sbrk" in result.message


def test_shards_processes_and_pytest(suite, tmp_path):
    code = doubling_code(tmp_path)
    shutil.copytree(suite, suite / "../wrong")
    save_case(tmp_path / "wrong/case1", [RAMP], [RAMP])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in code.items()]
    for n in (1, 2):
        arguments = "suite", "wrong", "-tgeneric", "-j2", f"--shard={n}/2", f"--json={n}.json", *flags
        crosskern("verify", *arguments, cwd=tmp_path, status=n - 1)
    assert "3 passed, 1 failed" in crosskern("merge", "1.json", "2.json", cwd=tmp_path, status=1)
    assert json.loads((tmp_path / "1.json").read_text())["results"][0]["sizes"]["code"] > 0
    settings = "library = lib/libnet.a", "adapter = src/adapter.c", "adapter_flags = -Iinclude", "targets = generic"
    write(tmp_path / "pytest.ini", "\ncrosskern_".join(["[pytest]", *settings]))
    output = run_module("pytest", "--crosskern=suite", "--crosskern=wrong", cwd=tmp_path, status=1)
    assert "1 failed, 3 passed" in output


@slow
@pytest.mark.parametrize(
    "target", [t.name for t in TARGETS.values() if t.emulated_cpu or runs_natively(t)], indirect=True
)
def test_a_real_generator(tmp_path, target):
    """The manual's page runs it natively and on the Cortex-M4."""
    suite, source = ROOT / "examples/digits_cnn", tmp_path / "digits.c"
    run(sys.executable, "-m", "emx_onnx_cgen", "compile", suite / "model.onnx", source, "--input-dim", "batch=1")
    library = archive(tmp_path / "libdigits.a", source.read_text(), target)
    assert verify(suite, target.name, library=library, adapter=ROOT / "examples/adapter/adapter.c")
