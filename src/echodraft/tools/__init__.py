"""The command and its parts. No server needs any of this."""
