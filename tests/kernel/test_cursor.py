import importlib
import pkgutil

import ckptds
from ckptds.kernel.cursor import Cursor


def subclasses(base):
    for kind in base.__subclasses__():
        yield kind
        yield from subclasses(kind)


def test_every_cursor_can_be_released_before_its_start_has_run():
    """Ctrl-C may come on the way into `start`, and must not turn into another error."""
    for module in pkgutil.walk_packages(ckptds.__path__, "ckptds."):
        if module.name.split(".")[1] in ("files", "ops", "plans"):
            importlib.import_module(module.name)
    kinds = [kind for kind in subclasses(Cursor) if kind.__module__.startswith("ckptds.")]
    plain = [kind for kind in kinds if kind.__init__ is Cursor.__init__]
    assert len(plain) > 30
    for kind in plain:
        object.__new__(kind).release()
