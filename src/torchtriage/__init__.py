"""Finds the real cause behind a PyTorch GPU crash.

The command line, its JSON and the names in `__all__` are the public interface. The subpackages are
private.
"""

# Not imported from `typing`, because every Python process of a rehearsed command runs this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchtriage.training.batcher import MicroBatcher
    from torchtriage.training.sampler import BalancedBatchSampler
    from torchtriage.virtual.library import virtual_gpu

__all__ = ["BalancedBatchSampler", "MicroBatcher", "virtual_gpu"]
__version__ = "0.1.0"

# These import torch, so each is loaded when it is first asked for.
_MODULES = {
    "BalancedBatchSampler": "training.sampler",
    "MicroBatcher": "training.batcher",
    "virtual_gpu": "virtual.library",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def load_ipython_extension(shell: object) -> None:
    from torchtriage import notebook

    notebook.load(shell)


def unload_ipython_extension(shell: object) -> None:
    from torchtriage import notebook

    notebook.unload(shell)
