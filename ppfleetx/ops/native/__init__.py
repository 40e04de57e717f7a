"""The C++ kernels for x86-64 processors: their sources, how they are built, and how they are loaded."""
