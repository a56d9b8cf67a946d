"""Pydantic models for what callers send and get. Those of an op are made from its record."""
