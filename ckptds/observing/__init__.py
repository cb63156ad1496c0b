"""Looking at a run from outside: its statistics, and what it is waiting for."""
