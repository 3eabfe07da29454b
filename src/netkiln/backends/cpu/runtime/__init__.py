"""The native code round the kernels: the interpreter and its program, the arena, and the pool of threads."""
