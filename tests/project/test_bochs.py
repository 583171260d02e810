"""The tests' own emulator for AVX-512 and AVX-VNNI computes, faults and ends as a real process does."""

import shutil
import signal
import subprocess

import numpy as np
import pytest

from tests.support import bochs
from tests.support.models import missing, run

pytestmark = pytest.mark.skipif(not bochs.host_is_x86(), reason="Bochs is used only on x86 hosts")

SOURCE = r"""
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int, char** arguments) {
  char* const page = static_cast<char*>(mmap(nullptr, 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(page, 4096, PROT_READ | PROT_WRITE);
  switch (arguments[1][0]) {
    case 'd':  // the dot products of each two vectors of the input, in both encodings
      for (__m512i x[2]; fread(x, sizeof x, 1, stdin);) {
        const __m512i sums = _mm512_dpbusd_epi32(_mm512_set1_epi32(5), x[0], x[1]);
        register __m256i bytes asm("ymm9") = _mm256_set1_epi32(5), words asm("ymm2") = bytes;
        register __m256i a asm("ymm11") = *(__m256i*)&x[0], b asm("ymm12") = *(__m256i*)&x[1];
        asm("%{vex%} vpdpbusd %3, %2, %0; %{vex%} vpdpwssd %3, %2, %1" : "+x"(bytes), "+x"(words) : "x"(a), "x"(b));
        const __m256i halves[] = {bytes, words};
        fwrite(&sums, sizeof sums, 1, stdout);
        fwrite(halves, sizeof halves, 1, stdout);
      }
      return 7;
    case 'w':  // the two instructions whose addresses Bochs gets wrong
      page[3] = 'a';
      asm volatile("%{evex%} vpinsrb $2, 3(%0), %%xmm1, %%xmm1; %{evex%} vpinsrb $3, -5(%0,%1), %%xmm1, %%xmm1;"
                   "%{evex%} vpextrw $1, %%xmm1, 6(%0); %{evex%} vpextrw $1, %%xmm1, 2(%0,%1)"
                   : : "r"(page), "r"(8ul) : "xmm1", "memory");
      fwrite(page, 1, 13, stdout);
      return 0;
    case 'm':  // a masked load of up to one byte more than the page has left
      asm volatile("vmovdqu8 (%0), %%zmm0%{%1%}" : : "r"(page + 4093), "Yk"((1ul << (arguments[1][1] - '0')) - 1));
      return 0;
    default:
      __builtin_trap();
  }
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("bochs-bin"):
        missing("Bochs is missing; run `make setup`")
    path = tmp_path_factory.mktemp("bochs") / "program"
    run("g++", "-static", "-mavx512bw", "-mavx512vnni", "-x", "c++", "-", "-o", path, input=SOURCE)
    return [*bochs.launcher(), path]


def test_dot_products_of_more_data_than_one_request_holds(program):
    pairs = np.random.default_rng(0).integers(0, 256, (1500, 2, 64), np.uint8)
    done = subprocess.run([*program, "d"], input=pairs.tobytes(), capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (7, b"")
    x, w = pairs[:, 0], pairs[:, 1]
    of_bytes = 5 + (x.astype(int) * w.view(np.int8)).reshape(-1, 16, 4).sum(-1)
    of_words = 5 + (x.view(np.int16).astype(int) * w.view(np.int16)).reshape(-1, 16, 2).sum(-1)
    expected = np.hstack([of_bytes, of_bytes[:, :8], of_words[:, :8]])
    np.testing.assert_array_equal(np.frombuffer(done.stdout, np.int32).reshape(-1, 32), expected)


def test_short_displacements_are_scaled_by_the_size_of_the_element(program):
    assert run(*program, "w").replace("\0", ".") == "...a..aa..aa."


@pytest.mark.parametrize(("mode", "status"), [("m3", 0), ("m4", -signal.SIGSEGV), ("trap", -signal.SIGILL)])
def test_a_fault_ends_it_with_its_signal(mode, status, program):
    run(*program, mode, status=status, stdin=subprocess.DEVNULL)
