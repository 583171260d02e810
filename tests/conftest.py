import os
from pathlib import Path

import pytest

from crosskern.build.host import is_installed
from crosskern.targets import TARGETS

pytest.register_assert_rewrite("tests.support")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(scope="session", autouse=True)
def _strict_builds_in_a_fresh_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSKERN_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        patch.setenv("CXXFLAGS", "-Werror")
        yield


def _missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(params=TARGETS)
def target(request):
    """Each target in turn. In CI, one that is not installed fails."""
    if not is_installed(TARGETS[request.param]):
        _missing(f"the toolchain of {request.param} is missing; run `make setup`")
    return TARGETS[request.param]


@pytest.fixture
def corpus():
    if not os.environ.get("CROSSKERN_CORPUS"):
        pytest.skip("CROSSKERN_CORPUS does not name a folder of real models")
    return Path(os.environ["CROSSKERN_CORPUS"]).resolve()
