"""Tables of operators for tests, and a worker's job done in this process, which has PyTorch already."""

import csv

from crosskern.optables import plan
from crosskern.optables.outcomes import RowResult, settled
from crosskern.optables.table import read_table
from crosskern.optables.work import Batch, Settings, work
from crosskern.plugins import read_plugin


def row(name, operator, *shapes, dtypes=("float32",), **cells):
    column = "api_name" if operator.startswith(("torch", "aclnn")) else "op_name"
    tensors = {"tensor_view_shapes": shapes, "tensor_dtypes": dtypes} if shapes else {}
    return {"testcase_name": name, column: operator, **tensors, **cells}


def write_table(path, *rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(column for cells in rows for column in cells)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def statuses(path):
    return {line["testcase_name"]: line["precision_status"] for line in read_csv(path)}


def verdicts(folder, *rows, target="torch:cpu", hooks=None, **settings):
    """By name. With `prepare`, there is no target."""
    table = read_table(write_table(folder / "cases.csv", *rows))
    if hooks:
        (folder / "hooks.py").write_text(hooks)
        settings["plugin"] = read_plugin(folder / "hooks.py")
    where = None if "prepare" in settings else plan.choose([target], None, {})[0]
    found = {one.name: settled(one, target) for one in table.rows}
    device = "cpu" if where and target == "torch:cpu" else ""
    batch = Batch(tuple(one for one in table.rows if not found[one.name]), where, device)
    return found | {x.result.case: x for x in work(batch, Settings(**settings)) if isinstance(x, RowResult)}


def assert_all_pass(found):
    assert {name: (x.status, x.result.message) for name, x in found.items() if x.status != "PASS"} == {}
