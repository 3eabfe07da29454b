"""Every kind of CPU kernel. A template's plan, which is plain data, lies beside the code that it generates."""
