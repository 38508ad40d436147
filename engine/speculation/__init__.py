"""Guesses the next tokens of decoding sequences, and checks the guesses within one step."""
