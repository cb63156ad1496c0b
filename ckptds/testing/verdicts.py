"""Saying what happened to a stream: whether elements were lost, repeated or reordered."""

from collections import Counter

from ckptds.testing.records import END, PASS_END, Record, rows_of, show


def verdict(expected: list[Record], position: int, found: list[Record]) -> str:
    """Compare `found`, which should have been `expected[position:]`. Either may stop short of the stream's end."""
    whole = expected[-1] in (END, PASS_END) and found[-1] in (END, PASS_END)
    before, rest, got = _elements(expected[:position]), _elements(expected[position:]), _elements(found)
    if rest == got:
        return "No element was lost, but a pass ends in another place."
    text = _judged("element", before, rest, got, whole)
    rows = [[rows_of(each) for each in elements] for elements in (before, rest, got)]
    if set(got) <= {*before, *rest} or any(None in each for each in rows):
        return text
    # Batches and packed rows that hold something else are better judged by what is in them.
    before, rest, got = ([row for element in each for row in element or ()] for each in rows)
    return text if rest == got else f"Within the elements' first array: {_judged('row', before, rest, got, whole)}"


def _judged(noun: str, before: list[Record], rest: list[Record], got: list[Record], whole: bool) -> str:
    stream = before + rest
    for start in sorted(range(len(stream) + 1), key=lambda start: abs(start - len(before)))[1:]:
        tail = stream[start:] if stream[start : start + 1] == got[:1] else None
        if tail is not None and (tail == got if whole else tail and tail[: len(got)] == got[: len(tail)]):
            if start > len(before):
                return _sentence(noun, {"lost": stream[len(before) : start]})
            return _sentence(noun, {"repeated": stream[start : len(before)]})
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
    return _sentence(noun, faults) or f"The {noun}s were reordered."


def _elements(records: list[Record]) -> list[Record]:
    return [each for each in records if each not in (END, PASS_END)]


def _sentence(noun: str, faults: dict[str, list[Record]]) -> str:
    return " ".join(
        f"{len(elements)} {noun}{' was' if len(elements) == 1 else 's were'} {what}: "
        f"{', '.join(map(show, elements[:3]))}{', ...' if len(elements) > 3 else '.'}"
        for what, elements in faults.items()
        if elements
    )
