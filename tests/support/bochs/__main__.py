"""The `crosskern` command with Bochs as an emulator: `python -m tests.support.bochs fuzz -t x86-avx512`."""

from crosskern.build import host
from crosskern.cli import main
from crosskern.system import workers
from tests.support import bochs

host.emulator = bochs.emulator
workers._START = (
    "import sys; sys.path[:] = sys.argv[3:]; from crosskern.build import host; from tests.support import bochs; "
    f"host.emulator = bochs.emulator; {workers._START}"
)
main()
