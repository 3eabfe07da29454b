"""TopK, sorts and non-maximum suppression."""
