"""The HTTP server behind `specstep serve`, which speaks OpenAI's protocol."""
