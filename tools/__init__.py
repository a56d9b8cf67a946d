"""Tools for those who work on gradwire. They are not installed."""
