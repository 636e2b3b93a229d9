from echodraft.tools.cli import app

app(prog_name="echodraft")
