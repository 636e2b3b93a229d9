"""Kimi Delta Attention (KDA) over a draft, with a snapshot of the state after each position."""

from echodraft.kernels.kda_verify.launch import kda_target_verify

__all__ = ["kda_target_verify"]
