"""Give every scheduler the flags that the server was launched with."""

import os
import sys

from sglang.srt.arg_groups.model_override_base import ResolvingConfig
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import ServerArgs

from echodraft.flags import given_flags, read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.ranks import model_ranks


def carry_flags(server_args: ServerArgs) -> None:
    """SGLang pickles an attribute whose name starts with an underscore with the arguments."""
    vars(server_args)["_echodraft_flags"] = given_flags()


def adopt_flags(server_args: ServerArgs) -> None:
    """In a scheduler, before it reads a flag. `doctor`'s arguments come from no launcher."""
    os.environ.update(vars(server_args).get("_echodraft_flags", {}))


def check_other_nodes() -> None:
    """Each node has a launcher of its own."""
    if get_parallel().nnodes > 1:
        model_ranks().require_same_flags(read_flags())


def refuse_ray(config: ResolvingConfig) -> None:
    """`RayEngine` does not set the option, but a process imports it only in order to use it."""
    if config.use_ray or "sglang.srt.ray.engine" in sys.modules:
        raise StartupError(
            "SGLang's Ray actors load no plugin, so they would run SGLang's own drafter, which "
            "shares text between all tenants. Launch without Ray, or set ECHODRAFT=0 to accept it."
        )
