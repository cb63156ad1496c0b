"""Where in a pipeline the witness is taken: at the last place that is the same for every rank."""

from ckptds.kernel.stage import Stage, runs_user_code
from ckptds.kernel.witness import ROWS, Recorder
from ckptds.ops.batching import Batch
from ckptds.ops.parts import Partitioned
from ckptds.plans.ranks import PASSING_ON, Distribute


def recorder_for(plan: Stage, epoch: int) -> Recorder | None:
    """None for a pipeline that runs none of the user's code. Its sources' identities say all there is to say."""
    last = next((each.input for each in plan.walk() if isinstance(each, Distribute)), plan)
    if not any(map(runs_user_code, last.walk())):
        return None
    maker = last
    while isinstance(maker, PASSING_ON):
        maker = maker.input
    if isinstance(maker, Partitioned):
        return Recorder(maker.make_part, _number(maker), epoch)
    if isinstance(maker, Batch) and not (maker.collate and last is plan):  # A rank collates only its own rows.
        return Recorder(maker.input.token, _number(maker.input), epoch)
    steps = 0 if last is not plan else 1 if last.facts.batched else ROWS
    return Recorder(last.token, _number(last), epoch, steps=steps)


def _number(stage: Stage) -> int:
    """The stage's number in the whole pipeline. Counting its own inputs is enough, since no branch joins later."""
    return sum(not each.transparent for each in stage.walk())
