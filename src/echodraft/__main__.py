from echodraft.cli import app

app(prog_name="echodraft")
