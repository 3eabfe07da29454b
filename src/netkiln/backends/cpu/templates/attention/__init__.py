"""Attention, with a softmax that is updated as the keys go by."""
