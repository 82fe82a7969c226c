"""ebbtide's entry points: its command, and the engines' plugins. All of it is internal.

Importing any part of `ebbtide` loads torch and the compiled extension. This package is outside it,
so that help is quick, and so that a failure to load them can be reported.
"""
