"""Other libraries' kernels, called as their engines call them.

A builder takes our op's arguments and gives a call that returns the output. Work that an engine
does once for all layers is done in the builder, and so isn't timed. Builders import their library,
so a peer that isn't installed raises there and is reported as left out.
"""
