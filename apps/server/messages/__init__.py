"""Anthropic's Messages, as a translation to and from a chat."""
