"""Taking the maps off the end of a pipeline, so that a plan can put a stage of its own beneath them."""

from typing import Any

from ckptds.kernel.stage import Stage
from ckptds.ops.mapping import Mapping, Numbered
from ckptds.ops.prefetch import Prefetch
from ckptds.parallel.calls import WrappedCall


class MapChain:
    """The maps at the end of a pipeline, with the prefetches between and after them.

    A map that draws counts its elements. Those counts move down into `source`, which therefore makes the snapshots of
    the whole pipeline, and whose items are nested pairs `(number, (number, ... element))`, the last map's first.
    """

    def __init__(self, last: Stage) -> None:
        self.stages: list[Mapping | Prefetch] = []
        """The last first."""
        while isinstance(last, Mapping | Prefetch):
            self.stages.append(last)
            last = last.input
        while self.stages and isinstance(self.stages[-1], Prefetch):
            last = self.stages.pop()
        self.source = last
        for stage in reversed(self.stages):
            if _is_numbered(stage):
                self.source = stage.source.with_inputs({None: self.source})  # type: ignore[union-attr]

    def over(self, source: Stage) -> Stage:
        """The maps over a stage that yields items of `self.source`. They hand its snapshots on as they are."""
        numbers = sum(map(_is_numbered, self.stages))
        for stage in reversed(self.stages):
            if isinstance(stage, Prefetch):
                source = stage.with_inputs({None: source})
                continue
            numbers -= _is_numbered(stage)
            call = stage.call
            for _ in range(numbers):
                call = _Inside(call)
            source = stage.replace(source=source, call=call)
        return source


def _is_numbered(stage: Stage) -> bool:
    return isinstance(stage, Mapping) and isinstance(stage.source, Numbered)


class _Inside(WrappedCall):
    """Leaves alone the number of a later map."""

    def __call__(self, numbered: tuple[int, Any]) -> Any:
        return numbered[0], self.call(numbered[1])

    def many(self, items: list[Any]) -> list[Any]:
        numbers, inner = zip(*items, strict=True)
        return list(zip(numbers, self.call.many(list(inner)), strict=True))
