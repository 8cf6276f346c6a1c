from fedweave.cli.app import app

app(prog_name="fedweave")
