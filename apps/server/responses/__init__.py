"""OpenAI's Responses, as a translation to and from a chat."""
