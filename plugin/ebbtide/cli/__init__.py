"""What the `ebbtide` command does. Its arguments are declared in `ebbtide_entry`."""

from ebbtide_entry.command import app

__all__ = ["app"]
