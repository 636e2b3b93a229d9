"""CUDA graphs, under vLLM's own capture and dispatch code.

A capture records the launches and fails on a wait for the device. A replay repeats them on the
same memory and runs no Python of the model's, so whatever a backend decided at capture stays.
"""

import contextlib

import torch
from vllm.distributed.parallel_state import GroupCoordinator

from vllm_cpu_rig import recording


@contextlib.contextmanager
def _no_communicator_to_prepare(group, context):
    yield context


def install():
    torch.cuda.CUDAGraph = recording.Graph
    torch.cuda.graph = lambda graph, *args, **kwargs: recording.capture(graph)
    GroupCoordinator.graph_capture = _no_communicator_to_prepare
    GroupCoordinator._all_reduce_out_place = recording.as_one_launch(
        GroupCoordinator._all_reduce_out_place
    )
