"""The commands' progress bars and printed reports. `ebbtide_entry` declares their arguments."""
