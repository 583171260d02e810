"""Targets of the user's own. Those on a serial line are in tests/runners/test_serial.py."""

import pytest

import crosskern as api
from crosskern import InputError, verify
from crosskern.build.target_file import read_target_file
from crosskern.system.validation import encode_toml
from tests.support.firmware import FIRMWARE, QEMU, target_file
from tests.support.models import RAMP, ROOT, crosskern, doubling_suite, run, run_module

on_m4 = pytest.mark.parametrize("target", ["cortex-m4"], indirect=True)


def written(folder, name, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "targets.toml").write_bytes(encode_toml({name: keys}))
    return folder / "targets.toml"


@pytest.mark.parametrize("target", ["aarch64-neon"], indirect=True)
def test_a_toolchain_file_is_read_again_for_each_run(target, tmp_path):
    folder = tmp_path / "it's a folder"
    file = written(folder, "pi", base="generic", toolchain="sdk.cmake", emulator="qemu-aarch64 -cpu cortex-a72")
    (folder / "sdk.cmake").write_text('include("${CMAKE_CURRENT_LIST_DIR}/inner.cmake")')
    sdk = "set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_SYSTEM_PROCESSOR aarch64)\nset(CMAKE_CXX_COMPILER {})"
    (folder / "inner.cmake").write_text(sdk.format("aarch64-linux-gnu-g++"))
    suite = doubling_suite(tmp_path / "suite")
    (result,) = verify(suite, "pi", target_file=file)
    assert result.passed and result.emulated and "sdk.cmake" in result.toolchain
    (folder / "inner.cmake").write_text(sdk.format("no-such-compiler"))
    (result,) = verify(suite, "pi", target_file=file)
    assert result.exit_status == 3 and f"check its settings in {file}" in result.message


def test_flags_reach_the_compiler_as_they_were_typed(tmp_path):
    header, text = tmp_path / "a b.h", r'''"a \"b\" ${c} 'd' `e` #f"'''
    header.write_text(f"static_assert(__builtin_strcmp(TEXT, {text}) == 0);")
    file = written(
        tmp_path, "mine", base="generic", flags=["-include", "{folder}/a b.h", f"-DTEXT={text}", "-ffast-math"]
    )
    suite = doubling_suite(tmp_path / "suite", "[tolerance.targets.generic]\natol = 0.5", error=0.25)
    assert "1 passed" in run_module("pytest", "--crosskern", suite, "--crosskern-target-file", file, cwd=tmp_path)
    header.write_text('static_assert(false, "it was read");')
    with pytest.raises(api.CrosskernError) as caught:
        api.compile(suite / "model.onnx", "mine", target_file=file)
    assert "it was read" in caught.value.log


@on_m4
def test_each_command_takes_the_file(target, tmp_path):
    file = written(tmp_path, "soft", base="cortex-m4", flags="-mfloat-abi=soft", ram_size=2000)
    suite, given = doubling_suite(tmp_path / "suite", error=1), ("--target-file", file)
    assert f"debug {suite} -t soft --case case0 --target-file {file}" in crosskern("verify", suite, *given, status=1)
    assert "Whole run:" in crosskern("profile", suite, *given)
    assert "On soft:" in crosskern("generate", suite / "model.onnx", "-o", tmp_path / "out", *given)
    assert "give the --target-file" in crosskern("build", tmp_path / "out", status=2)
    assert "libmodel.a" in crosskern("build", tmp_path / "out", *given)
    with api.compile(suite / "model.onnx", "soft", target_file=file) as network:
        assert network.run(RAMP)[0].tolist() == (2 * RAMP).tolist()
    assert "bytes of RAM, but soft has 2,000" in crosskern("verify", ROOT / "examples/digits_cnn", *given, status=2)


@on_m4
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"emulator": "no-such-emulator"}, "mps2 needs no-such-emulator, which was not found"),
        ({"emulator": "false"}, "the runner did not start"),
        ({"emulator": "true", "flags": "-mcpu=cortex-m3 -mfloat-abi=soft"}, "the code does not compile for mps2"),
        ({"emulator": "true", "port": "port.c"}, "the library builds for mps2, but its runner does not"),
    ],
)
def test_a_wrong_setting_is_not_blamed_on_the_code(keys, cause, target, tmp_path):
    (result,) = verify(doubling_suite(tmp_path / "suite"), target_file=target_file(tmp_path / "port", **keys))
    assert result.exit_status == 3 and cause in result.message and "targets.toml" in result.message


def test_a_native_target_does_not_blame_the_code_either(tmp_path):
    suite = doubling_suite(tmp_path / "suite")
    for keys in ({"flags": "-include missing.h"}, {"emulator": "false"}):
        (result,) = verify(suite, target_file=written(tmp_path, "mine", base="generic", **keys))
        assert result.exit_status == 3 and "targets.toml" in result.message


def test_link_flags_keep_their_order_and_their_text(tmp_path):
    """Nothing refers to the library's constructor, so only --whole-archive brings it in."""
    (tmp_path / "mark.c").write_text(
        f'#include <stdio.h>\n__attribute__((constructor)) void mark(void) {{ fopen("{tmp_path}/mark", "w"); }}'
    )
    run("cc", "-c", "mark.c", cwd=tmp_path)
    run("ar", "rc", "lib $a.a", "mark.o", cwd=tmp_path)
    flags = "-l m -Wl,--whole-archive '{folder}/lib $a.a' -Wl,--no-whole-archive"
    assert verify(
        doubling_suite(tmp_path / "suite"), target_file=written(tmp_path, "mine", base="generic", link_flags=flags)
    )
    assert (tmp_path / "mark").exists()


def test_what_was_made_with_other_settings_is_refused(tmp_path):
    suite, given = doubling_suite(tmp_path / "suite"), ("--target-file", tmp_path / "targets.toml")
    written(tmp_path, "mine", base="generic", flags="-DFIRST")
    crosskern("generate", suite / "model.onnx", "-o", tmp_path / "out", *given)
    crosskern("verify", suite, "--export", tmp_path / "export", *given)
    written(tmp_path, "mine", base="generic", flags="-DFIRST", emulator="env")
    assert "1 passed" in crosskern("verify", tmp_path / "export", *given)
    written(tmp_path, "mine", base="generic", flags="-DSECOND")
    assert "-DFIRST" in crosskern("build", tmp_path / "out", *given, status=2)
    assert "export it again" in crosskern("verify", tmp_path / "export", *given, status=2)


@on_m4
def test_flags_may_name_another_core(target, tmp_path):
    suite = ROOT / "examples/digits_cnn"
    assert verify(suite, target_file=written(tmp_path, "m7", base="cortex-m4", flags="-mcpu=cortex-m7"))
    result, *_ = verify(suite, target_file=written(tmp_path, "fpv5", base="cortex-m4", flags="-mfpu=fpv5-d16"))
    assert result.exit_status == 3 and "does not have" in result.message and "targets.toml" in result.message


@on_m4
def test_a_toolchain_of_ones_own_needs_no_port(target, tmp_path):
    compiler = "set(CMAKE_CXX_COMPILER arm-none-eabi-g++)\nset(CMAKE_C_COMPILER arm-none-eabi-gcc)"
    (tmp_path / "gcc.cmake").write_text(f"set(CMAKE_SYSTEM_NAME Generic)\n{compiler}")
    file = written(tmp_path, "mine", base="cortex-m4", toolchain="gcc.cmake", flags=list(target.flags))
    assert verify(doubling_suite(tmp_path / "suite"), target_file=file)


@on_m4
def test_calls_that_cannot_be_followed_leave_the_stack_unknown(target, tmp_path):
    file = written(tmp_path, "far", base="cortex-m4", flags="-mlong-calls -ffunction-sections")
    model = ROOT / "examples/digits_int8/model.tflite"
    assert "stack: not known" in crosskern("generate", model, "-o", tmp_path / "out", "--target-file", file)


@on_m4
def test_portable_code_can_move_to_bare_metal(target, tmp_path):
    keys = {"base": "generic", "platform": "bare-metal", "toolchain": "m3.cmake", "flags": "-mthumb -mcpu=cortex-m3"}
    emulator = [*QEMU, "-serial", "stdio", "-kernel"]
    file = target_file(tmp_path, **keys, emulator=emulator)
    compilers = "set(CMAKE_C_COMPILER arm-none-eabi-gcc)\nset(CMAKE_CXX_COMPILER arm-none-eabi-g++)"
    (tmp_path / "m3.cmake").write_text(f"set(CMAKE_SYSTEM_NAME Generic)\n{compilers}")
    assert verify(ROOT / "examples/digits_int8", target_file=file)


def test_the_examples_file_is_valid():
    assert [target.base_name for target in read_target_file(FIRMWARE / "targets.toml").values()] == ["cortex-m4"]


_M4 = '[a]\nbase = "cortex-m4"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no target"),
        ('base = "cortex-m4"', "base is outside any target"),
        ('[cortex-m4]\nbase = "cortex-m4"', "that name is taken"),
        ('["../up"]\nbase = "cortex-m4"', "use only letters"),
        ("[a]", "base is missing"),
        ('[a]\nbase = "cortex-m7"', "there is no base 'cortex-m7'"),
        (_M4 + 'serail = "x"', "did you mean 'serial'"),
        (_M4 + 'toolchain = "gone.cmake"', "gone.cmake, which is not a file"),
        (_M4 + 'flags = "-DA=\'1"', "cannot split flags"),
        (_M4 + 'flags = ["-DA=1;2"]', "flags has ';' in it"),
        (_M4 + 'serial = "x"', "needs both flash"),
        (_M4 + 'serial = "x"\nflash = "st-flash write"', r"put \{program\}"),
        (_M4 + 'serial = "x"\nflash = "f {program}"', "needs port"),
        (_M4 + 'serial = "x"\nflash = "f {program}"\nemulator = "e"', "both an emulator and a board"),
        (_M4 + "baud = 9600", "baud is for a board on a serial line"),
        (_M4 + "flash_size = 16_000_000", "a larger board needs a port"),
        (_M4 + 'port = "targets.toml"', "a port needs a way to run"),
        ('[a]\nbase = "aarch64-neon"\nport = "targets.toml"', "are for bare metal"),
        ('[a]\nbase = "generic"\nplatform = "bare-metal"', "needs a toolchain, a port"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, cause, tmp_path):
    (tmp_path / "targets.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_target_file(tmp_path / "targets.toml")
