"""What the rest of SB3 expects of an algorithm: its buffer, callbacks, keywords, logs and saved file."""
