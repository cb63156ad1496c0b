"""`from_stateful`: another library's iterator as a source."""

import copy
from collections.abc import Callable
from typing import Any

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run
from ckptds.core.foreign import Stateful
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.snapshot import Foreign
from ckptds.core.stage import Role, Stage, arg
from ckptds.errors import NotSerializableError


class FromStateful(Stage):
    op = "from_stateful"
    layout = {"index": Kind.COUNT, "state": Kind.FOREIGN}
    factory: Callable[[], Any] = arg(checks.function, Role.FUNCTION)
    identity: Any = arg(checks.plain)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _StatefulCursor(self, ctx, state)

    def portable(self) -> dict[str, Any]:
        raise NotSerializableError("a foreign iterator belongs to one process. Save a plain state, and rebuild it.")


class _StatefulCursor(Cursor[FromStateful]):
    source: Stateful | None = None

    def start(self, state: Snapshot) -> None:
        self.index, self.state = state or (0, Foreign.of("from_stateful", None))
        self.source = Stateful(self.stage.factory())
        if self.index:
            self.source.set_state(copy.deepcopy(self.state.get()))

    def run(self) -> Run:
        assert self.source
        while (element := next(self.source, END)) is not END:
            self.index += 1
            self.state = Foreign.of("from_stateful", copy.deepcopy(self.source.get_state()))
            yield element

    def snapshot(self) -> Snapshot:
        return self.index, self.state

    def release(self) -> None:
        if self.source:
            self.source.close()
