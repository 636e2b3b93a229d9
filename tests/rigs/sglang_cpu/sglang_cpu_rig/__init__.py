"""An SGLang plugin that stands in for what an accelerator would bring.

`RIG_FEATURES` lists, with commas, the modules of this package to switch on.
"""

import importlib
import os


def register():
    for feature in filter(None, os.environ.get("RIG_FEATURES", "").split(",")):
        importlib.import_module(f"{__name__}.{feature}")
