"""Draft heads: small networks that read the target's hidden states, each run as an engine."""
