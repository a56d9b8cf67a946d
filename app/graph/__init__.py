"""The compiler's intermediate form: a graph of a few primitives, whose sizes are symbols.

Ops are written in it, and so are derivatives, which is why those can be differentiated again.
"""
