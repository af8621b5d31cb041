"""Conversations: their prompts, and the reasoning and tool calls in their answers."""

from specstep.chat.encoder import ChatEncoder
from specstep.chat.formats import Parsers
from specstep.chat.jobs import ChatJobs
from specstep.chat.options import ChatOptions
from specstep.chat.template import ChatTemplate

__all__ = ["ChatEncoder", "ChatJobs", "ChatOptions", "ChatTemplate", "Parsers"]
