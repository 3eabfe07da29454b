"""Reading an image at positions that arrive as data."""
