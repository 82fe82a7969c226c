"""The work of `ebbtide doctor`: checking the install, and previewing a start-up table."""
