"""Turns a model into something that runs: a build of its generated code, or another runtime."""

from crosskern.network.built import Built, build, build_project
from crosskern.network.choice import (
    choose_targets,
    generated_targets,
    one_generated_target,
    one_target,
    require_one_level,
)
from crosskern.network.loading import Network, load_network

__all__ = [
    "Built",
    "Network",
    "build",
    "build_project",
    "choose_targets",
    "generated_targets",
    "load_network",
    "one_generated_target",
    "one_target",
    "require_one_level",
]
