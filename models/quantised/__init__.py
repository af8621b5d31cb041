"""Reads safetensors checkpoints that are stored quantised: AWQ, GPTQ, FP8 and their like."""
