"""Starts or joins the ranks of an `LLM`, and keeps their requests in step."""
