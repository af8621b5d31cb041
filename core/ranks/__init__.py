"""The communicator of several ranks, and the links that carry its messages."""
