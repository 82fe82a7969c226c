"""What the `ebbtide` command does. Its arguments are declared in `ebbtide_entry`."""
