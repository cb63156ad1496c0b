"""The `ckptds` command."""

from ckptds._cli.commands import main

__all__ = ["main"]
