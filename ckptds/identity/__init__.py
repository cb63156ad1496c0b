"""Telling whether data or a function has changed."""
