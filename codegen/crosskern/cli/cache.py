"""The cache command."""

from typing import Annotated

from typer import Option


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove every build that no process is using.")] = False,
) -> None:
    """Show where the build cache is and how full it is, or clear it.

    CROSSKERN_CACHE moves it, and CROSSKERN_CACHE_SIZE sets its size limit, such as 500M or 20G.
    """
    from crosskern.build import upkeep
    from crosskern.build.cache import builds_folder, cache_folder
    from crosskern.reports.terminal import show

    bound, builds = upkeep.bound(), builds_folder()
    if clear:
        upkeep.sweep(builds)
        upkeep.trim(builds, 0)
    entries = upkeep.entries(builds)
    size = sum(entry.size for entry in entries)
    show(f"{cache_folder()}: {len(entries)} build(s), {size / 2**20:,.1f} MiB of at most {bound / 2**20:,.1f} MiB")
    if clear and entries:
        show("Those that remain are in use, or are not yours to remove.")
