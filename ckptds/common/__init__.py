"""Small helpers that every layer may use: argument checks, messages and optional imports."""
