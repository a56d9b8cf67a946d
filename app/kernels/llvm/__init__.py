"""Kernels for the CPU that are generated at run time, as LLVM IR."""
