"""Reads llama.cpp's GGUF files as if they were checkpoints of transformers."""
