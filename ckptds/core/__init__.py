"""What every operator builds on: stages and cursors, replay, identity, keyed randomness, nested elements."""
