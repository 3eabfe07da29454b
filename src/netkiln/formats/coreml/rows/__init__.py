"""MIL's operators, a file for each family. Importing this fills the table."""

from netkiln.formats.coreml.rows import (  # noqa: F401
    compression,
    control,
    convolution,
    elementwise,
    images,
    indexing,
    products,
    recurrent,
    reductions,
    regions,
    shapes,
)
