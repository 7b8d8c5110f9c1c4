"""Every private part of PyTorch that gradsight relies on. Check this file first when PyTorch is upgraded."""

from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
