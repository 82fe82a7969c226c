from ebbtide.cli import app

app(prog_name="ebbtide")
