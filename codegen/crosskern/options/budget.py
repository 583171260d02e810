"""Limits on a build's time and memory."""

from dataclasses import dataclass

from crosskern.options.declaration import declared, option


@dataclass(frozen=True)
class Budget:
    max_time_ms: float | None = option(
        None, "Fail if a run's median time is more. Not judged under emulation.", metavar="MS", is_positive=True
    )
    max_arena: int | None = option(None, "Fail if the arena is larger.", metavar="BYTES")
    max_size: int | None = option(None, "Fail if code plus weights are larger.", metavar="BYTES")
    max_instructions: int | None = option(None, "Fail if a run takes more. Judged on the Cortex-M targets.")


BUDGET = declared(Budget, "Budgets", overrides_suite=True)
