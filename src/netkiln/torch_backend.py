"""Where `torch.compile(model, backend="netkiln")` finds its back end."""

from netkiln.interop.torch_compile import compile_graph

__all__ = ["compile_graph"]
