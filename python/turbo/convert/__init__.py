"""Turns Hugging Face checkpoints into the engine format, in memory or on disk. Private, but for its command."""
