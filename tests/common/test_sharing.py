import pytest

from ckptds.common.sharing import Findings
from tests.helpers import Counting


def test_the_results_that_were_used_last_are_kept():
    findings, find = Findings(2), Counting(lambda: None)
    calls = []
    for key in "abacab":
        findings.get(key, find)
        calls.append(find.calls)
    assert calls == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("moment", [1, 2, 3])
def test_closing_in_the_middle_of_a_look_up_does_no_harm(moment):
    """As a signal handler or another thread may, when it closes an iterator."""
    findings, hashes = Findings(), []

    class Key:
        def __hash__(self):
            hashes.append(self)
            if len(hashes) == moment:
                findings.close()
            return 0

    assert findings.get(Key(), lambda: "found") == "found"
