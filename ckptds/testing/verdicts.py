"""Saying what happened to a stream: whether elements were lost, repeated or reordered."""

from collections import Counter

from ckptds.testing.records import END, PASS_END, Record, show


def verdict(expected: list[Record], position: int, found: list[Record]) -> str:
    """Compare `found`, which should have been `expected[position:]`. Either may stop short of the stream's end."""
    whole = expected[-1] in (END, PASS_END) and found[-1] in (END, PASS_END)
    before, rest, got = _elements(expected[:position]), _elements(expected[position:]), _elements(found)
    if rest == got:
        return "No element was lost, but a pass ends in another place."
    stream = before + rest
    for start in sorted(range(len(stream) + 1), key=lambda start: abs(start - len(before)))[1:]:
        tail = stream[start:] if stream[start : start + 1] == got[:1] else None
        if tail is not None and (tail == got if whole else tail and tail[: len(got)] == got[: len(tail)]):
            if start > len(before):
                return _sentence({"lost": stream[len(before) : start]})
            return _sentence({"repeated": stream[start : len(before)]})
    # Where the stream goes on, an element may yet come, so only the first half of what was seen is judged.
    judged = max(len(rest), len(got)) if whole else (len(rest) + 1) // 2
    lost = Counter(rest[:judged]) - Counter(got)
    surplus = list((Counter(got[:judged]) - Counter(rest)).elements())
    known = set(stream)
    faults = {
        "lost": list(lost.elements()),
        "repeated": [each for each in surplus if each in known],
        "changed, or new": [each for each in surplus if each not in known],
    }
    return _sentence(faults) or "The elements were reordered."


def _elements(records: list[Record]) -> list[Record]:
    return [each for each in records if each not in (END, PASS_END)]


def _sentence(faults: dict[str, list[Record]]) -> str:
    return " ".join(
        f"{len(elements)} element{' was' if len(elements) == 1 else 's were'} {what}: "
        f"{', '.join(map(show, elements[:3]))}{', ...' if len(elements) > 3 else '.'}"
        for what, elements in faults.items()
        if elements
    )
