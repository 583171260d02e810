"""A check of crosskern.pytorch.profile that suits any device."""

import re

import pytest
import torch

from crosskern.pytorch import analyse, profile, schedule


def check_a_training_loop(device, tmp_path):
    plan = schedule(wait=1, warmup=1, active=3, repeat=2)
    profiler = profile(device, tmp_path, schedule=plan, metadata={"batch": 4}, record_shapes=True)
    model, x = torch.nn.Linear(32, 16).to(device), torch.ones(64, 32).to(device)
    with profiler:
        for _ in range(11):
            model(x).relu().sum().backward()
            profiler.step()
    assert len({trace.trace_id for trace in profiler.traces}) == 2
    for trace, again in zip(profiler.traces, analyse(tmp_path), strict=True):
        (relu,) = (row for row in trace.rows if re.search("clamp_min|Relu$", row["ops"]) or "Relu_" in row["layers"])
        assert (relu["calls"], relu["rounds"]) == (3, 3) and relu["median_us"] > 0
        assert not trace.notes and all((row["unit"] == "cpu") == (device == "cpu") for row in trace.rows)
        assert sum(row["percent"] for row in trace.rows) == pytest.approx(100, abs=0.1)
        assert (again.rows, again.trace_id, again.metadata) == (trace.rows, trace.trace_id, {"batch": "4"})
