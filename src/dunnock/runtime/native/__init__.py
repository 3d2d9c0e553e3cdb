"""The native back end: compiling and caching machine code, and calling it on threads."""
