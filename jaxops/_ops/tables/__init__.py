"""Embedding tables: look-ups, bags, hashing, and the row-sparse optimizer step."""
