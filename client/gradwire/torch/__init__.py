"""gradwire inside PyTorch."""

from typing import TYPE_CHECKING, Any

import torch

from gradwire.torch._function import function

__all__ = ["function"]

# Whole models rest on the internals of `torch.export`, which change from release to release.
if TYPE_CHECKING or torch.__version__ >= "2.10.0a0":
    from gradwire.torch._export import export
    from gradwire.torch._remote import Remote, remote
    from gradwire.torch._training import TrainStep, train_step

    __all__ += ["Remote", "TrainStep", "export", "remote", "train_step"]
else:

    def __getattr__(name: str) -> Any:
        if name in ("Remote", "TrainStep", "export", "remote", "train_step"):
            raise ImportError(
                f"gradwire.torch.{name} needs PyTorch 2.10 or later, not {torch.__version__}"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
