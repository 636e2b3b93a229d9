"""The wrappers that loggers put around a request and its response, one to a module."""

import re

from echodraft.tools.logs.forms import sglang, vllm
from echodraft.tools.logs.forms.base import Form
from echodraft.tools.logs.forms.batch import Batch
from echodraft.tools.logs.forms.langfuse import Langfuse
from echodraft.tools.logs.forms.litellm import LiteLlm
from echodraft.tools.logs.forms.otel import OpenTelemetry
from echodraft.tools.logs.forms.plain import Plain

# The first that matches a record reads it. The last matches any object.
FORMS: tuple[type[Form], ...] = (
    *(sglang.SglangLog, vllm.VllmLog),
    *(OpenTelemetry, Langfuse, LiteLlm, Batch, Plain),
)
SERVER_LINE = re.compile(f"^(?:{sglang.SERVER_LINE}|{vllm.SERVER_LINE})", re.MULTILINE)
