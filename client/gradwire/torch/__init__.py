"""gradwire inside PyTorch."""

from gradwire.torch._export import export
from gradwire.torch._function import function
from gradwire.torch._remote import Remote, remote
from gradwire.torch._training import TrainStep, train_step

__all__ = ["Remote", "TrainStep", "export", "function", "remote", "train_step"]
