"""Matrix products and direct convolutions."""
