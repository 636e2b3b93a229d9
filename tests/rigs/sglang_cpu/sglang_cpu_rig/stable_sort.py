"""On a GPU torch sorts a vocabulary stably, asked to or not. On a CPU it may shuffle the ties."""

import functools

import torch

torch.Tensor.sort = functools.partialmethod(torch.Tensor.sort, stable=True)
