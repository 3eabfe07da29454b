"""The rows of the operator table. Importing this fills it."""

from netkiln.formats.nnef.rows import (  # noqa: F401
    control,
    elementwise,
    indexing,
    products,
    quantized,
    reductions,
    resampling,
    shapes,
    windows,
)
