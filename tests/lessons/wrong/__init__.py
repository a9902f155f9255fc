"""Typical mistakes. `tNN.WRONG` lists (exercise, answer, words that the message must hold)."""
