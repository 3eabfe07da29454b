"""Writes LLVM IR, compiles it, and links the result into this process."""
