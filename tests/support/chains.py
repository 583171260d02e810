"""Makes every chain that can be made, and not only those at the arena's peak, so that one build tests many."""

from crosskern.lowering.arena import lifetimes
from crosskern.lowering.banding import made
from crosskern.lowering.chains import drafts


def chains_of_at_most(longest):
    """Returns a stand-in for `with_chains`."""

    def with_chains(steps, members, _):
        lives, chosen, last = lifetimes(steps), [], len(steps) - 1
        while last >= 0:
            chosen[:0] = found = list(drafts(members, last, lives))[:longest][-1:]
            last = found[0].steps.start - 1 if found else last - 1
        return made(steps, chosen)

    return with_chains
