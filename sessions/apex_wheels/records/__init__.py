"""The stored formats, those of earlier releases too, and the one rule for a verdict."""
