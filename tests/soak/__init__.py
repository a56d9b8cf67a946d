"""Users who work on through faults, and check every answer. `make soak` runs it."""
