"""The boards command."""

from typing import Annotated, Any

from typer import Argument, Exit

from crosskern.cli.declared import takes
from crosskern.errors import BoardFailure
from crosskern.options import RUNNING, only


@takes(*only(RUNNING, "boards"))
def boards(
    name: Annotated[
        str | None, Argument(metavar="[BOARD]", help="A name, a tag or an ssh:// address.  [default: all]")
    ] = None,
    **values: Any,
) -> None:
    """Show which boards are free, who holds the others, and which cannot be reached.

    The exit status is 3 if a BOARD was named and nothing of that name answers.
    """
    from concurrent.futures import ThreadPoolExecutor

    from crosskern.boards.choice import choose_board
    from crosskern.boards.inventory import read_inventory
    from crosskern.reports.tables import show_table
    from crosskern.reports.terminal import show

    choice = choose_board(name, inventory := values["boards"])
    chosen = choice.boards if choice else read_inventory(inventory)
    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(board.status) for board in chosen]
    rows, faults = [], []
    for board, future in zip(chosen, futures, strict=True):
        row = [board.name, board.keys.host, " ".join(board.keys.targets), " ".join(board.keys.tags)]
        try:
            status = future.result()
        except BoardFailure as error:
            rows.append([*row, "", "", "unreachable"])
            faults.append(f"{board.name}: {error}")
        else:
            space = "" if status.free_bytes is None else f"{status.free_bytes / 2**20:.1f} MB"
            state = "free" if status.holder is None else f"held by {status.holder or 'another job'}"
            rows.append([*row, status.machine, space, state])
    show_table(
        ["board", "host", "targets", "tags", "machine", "space", "state"], rows, prose=["targets", "tags", "state"]
    )
    for fault in faults:
        show(fault)
    raise Exit(BoardFailure.exit_status if choice and len(faults) == len(chosen) else 0)
