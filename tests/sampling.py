"""Keeping the README's test command short."""

import pytest


def sampled(cases, every):
    """Cases for `parametrize`, of which a plain run takes one in `every`. The rest are marked `thorough`."""
    params = [case if hasattr(case, "marks") else pytest.param(*_values(case)) for case in cases]
    return [
        pytest.param(*param.values, id=param.id, marks=[*param.marks, *[pytest.mark.thorough] * bool(number % every)])
        for number, param in enumerate(params)
    ]


def _values(case):
    return case if type(case) is tuple else (case,)
