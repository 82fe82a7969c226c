from ebbtide_entry.command import app

app(prog_name="ebbtide")
