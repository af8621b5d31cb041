"""Runs a transformers model on specstep's matmul, with a state for each request that rolls back."""
