"""What the tools for operators and devices have stored. The samples are frozen: every release must read them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from crosskern import InputError
from crosskern.optables.table import read_table
from crosskern.pytorch import analyse, compare_dispatch
from crosskern.reports.rerun import read_results
from tests.support.tables import assert_all_pass, read_csv, verdicts

HERE = Path(__file__).parent


def of_a_later_release(sample, file, tmp_path):
    folder = shutil.copytree(HERE / sample, tmp_path / "later")
    (folder / file).write_text((folder / file).read_text().replace('"format_version": 1', '"format_version": 2'))
    return folder


@pytest.mark.parametrize("folders", [["bin"], ["npy", "bin"]])
def test_prepared_data(tmp_path, folders):
    rows = read_csv(HERE / "prepared-1/cases.csv")
    found = verdicts(tmp_path, *rows, replay=tuple(HERE / "prepared-1" / name for name in folders))
    assert_all_pass(found)
    assert len(found) == 3 and all(x.reference.endswith(", replayed") for x in found.values())


def test_prepared_data_of_a_later_release(tmp_path):
    folder = of_a_later_release("prepared-1", "bin/cat+checksums.json", tmp_path)
    found = verdicts(tmp_path, *read_csv(folder / "cases.csv"), replay=(folder / "bin",))["cat"]
    assert found.status == "MANUAL_DATA_FAILURE" and "upgrade" in found.result.message


def test_results(tmp_path):
    sample = HERE / "ops-results-1"
    table = read_table(sample / "cases.csv")
    earlier = read_results(sample / "results.csv", table)
    assert [row.name for row in table.rows if earlier.has_failed(row, "torch:cpu")] == ["=wrong", "bad cell"]
    assert earlier.seed == 7
    (later := tmp_path / "r.csv").write_text((sample / "results.csv").read_text().replace(",1\n", ",2\n"))
    with pytest.raises(InputError, match="upgrade"):
        read_results(later, table)


class FirstCallIsWrong(TorchDispatchMode):
    """The second is the reference's."""

    error = 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op == torch.ops.aten.neg.default:
            result, self.error = result + self.error, 0
        return result


def negate_wrongly(folder):
    x = torch.tensor([1.0, 2.0])
    with FirstCallIsWrong(), compare_dispatch(folder, device="cpu", dump="failures"):
        x.neg()


def test_a_dispatch_folder_is_replaced_by_one_with_all_that_it_had(tmp_path):
    old = HERE / "dispatch-1"
    negate_wrongly(new := shutil.copytree(old, tmp_path / "run"))
    (was,), (now,) = (read_csv(folder / "calls.csv") for folder in (old, new))
    assert all(now[column] == was[column] for column in was.keys() - {"stack", "message"})
    assert was["stack"] != now["stack"]
    was, now = (json.loads((folder / "summary.json").read_text()) for folder in (old, new))
    assert was["first_bad"].keys() <= now["first_bad"].keys() and was["failed"].keys() == now["failed"].keys()
    assert all(now[key] == was[key] for key in was.keys() - {"first_bad", "failed"})
    dumps = [path.relative_to(old) for path in old.glob("*/*.npy")]
    assert len(dumps) == 4 and all(np.array_equal(np.load(old / name), np.load(new / name)) for name in dumps)


def test_a_dispatch_folder_of_a_later_release_is_left_alone(tmp_path):
    folder = of_a_later_release("dispatch-1", "summary.json", tmp_path)
    with pytest.raises(InputError, match="upgrade"):
        negate_wrongly(folder)
    assert len([*folder.glob("*/*.npy")]) == 4


def test_a_profilers_folder(tmp_path):
    (trace,) = analyse(HERE / "profiler-1")
    product = trace.rows[0]
    assert (product["kernel"], product["input_shapes"], trace.metadata) == ("aten::mm", "2x3; 3x4", {"run": "7"})
    own_times = 8.142 - 0.19 - 0.08 - 0.07, 27.361 - 1.862 - 0.09 - 0.07  # of the two events, less their children
    assert (product["fastest_us"], product["slowest_us"]) == pytest.approx(own_times)
    with pytest.raises(InputError, match="upgrade"):
        analyse(of_a_later_release("profiler-1", "profiler_info.json", tmp_path))
