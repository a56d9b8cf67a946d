"""gradwire inside PyTorch."""

from gradwire.torch._function import function

__all__ = ["function"]
