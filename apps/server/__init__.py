"""The HTTP server behind `specstep serve`, which speaks OpenAI's protocol."""

KEY_VARIABLE = "SPECSTEP_API_KEY"
