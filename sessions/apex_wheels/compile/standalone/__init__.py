"""Code that runs inside a build. It imports nothing from the rest of this tool, and `start.py` starts it."""
