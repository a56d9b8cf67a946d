"""Bytes to named tensors and back, one file a format."""
