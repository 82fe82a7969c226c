"""One module for each of the commands that time kernels. Each defines `SUITE`."""
