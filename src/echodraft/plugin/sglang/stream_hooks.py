"""The hooks that make a streamed response plain decoding's."""

from echodraft.plugin.hooks import Hook

# Applied in a process that takes requests.
STREAM_HOOKS: tuple[Hook, ...] = ()
