"""The life of a call, with no HTTP in it."""
