"""Tokenizers, chats and preprocessing."""
