"""The defaults that make `echodraft ab` a demo: an engine, its servers and built-in requests."""

REPORT_FORMAT = "echodraft-demo-1"
