"""Context effects: their size, their cause, and the placement of decoys."""
