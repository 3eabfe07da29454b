"""Code for the generic kernels, which compute whatever no template claims."""
