"""Stages, cursors and snapshots. It names no operator."""
