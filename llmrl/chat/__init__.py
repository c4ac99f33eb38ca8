"""Between messages and a model's tokens. Nothing outside this package knows how any chat template writes them."""

lazy from llmrl.chat.format import ChatFormat

__all__ = ["ChatFormat"]
