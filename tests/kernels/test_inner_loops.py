import pytest

from tests.support.inner_loops import inner_loops, spills, work


@pytest.mark.parametrize("target", ["armv7-neon", "aarch64-neon", "aarch64-dotprod"], indirect=True)
def test_the_hot_neon_loops_keep_their_vectors_in_registers(target, tmp_path):
    loops = inner_loops(target, tmp_path)
    assert all(map(work, loops.values()))
    assert {name: spills(loop) for name, loop in loops.items() if spills(loop)} == {}


def test_a_spill_is_seen():
    spilling = ["\tstr\tq3, [sp, 16]", "\tldp\tq0, q1, [sp]", "\tvldr\td16, [sp, #8]", "\tvst1.64\t{d16-d17}, [sp:64]"]
    assert spills([*spilling, "\tldr\tq3, [x1, 16]", "\tldr\tx3, [sp, 16]"]) == spilling
