"""What a rank's patterns have matched. Ranks start seconds apart, and one may see a file that the others do not."""

from ckptds.kernel.stage import Stage
from ckptds.ops.parts import Partitioned

MOST_LISTINGS = 64

LISTED_DIFFERENTLY = (
    "the ranks have found different files for one pattern, as when a file arrives while they start. So they cut "
    "different lists into shares: some data is read by two ranks, and some by none. Start the job again, with "
    "adapt=True if it has saved since. An index= or a list of names holds the files still."
)


def listings_of(stage: Stage) -> dict[str, str]:
    """A digest of the matched names, by a digest of the patterns. Of parts, it covers those that have been built."""
    found: dict[str, str] = {}
    for each in stage.walk():
        found |= each.data.listings(each)
        for part in list(each.built.values()) if isinstance(each, Partitioned) else ():
            if any(inner.divides for inner in part.walk()):  # Otherwise its files may be those of one node's disk.
                found |= listings_of(part)
    return dict(sorted(found.items())[:MOST_LISTINGS])
