"""The names of what a build's programs share in its scratch folder. formats.py describes the JSON files."""

# This tool writes these before the build.
DRIVER_REQUEST = "request.json"
LAUNCHER_PLAN = "launcher.json"
CELL = "cell.json"
STAND_INS = "stand-ins"  # the folder of programs that leads PATH

# The driver writes these.
BUILD_PLAN = "plan.json"
PRECOMPILED_TEXTS = "precompiled.json"  # the text of the precompiled header of each source that gets one
OUTPUT = "output"  # the folder with the project's own wheel

# The launcher writes these.
JOURNAL = "compiled.jsonl"
RUNNING = "running"  # a folder with one note for each compiler at work, and an empty one for each that waits
LINKED = "linked"  # a folder with a copy of each library and program that the build made
DROPPED_FLAGS = "dropped-flags.txt"
CHANGED_FLAGS = "changed-flags.txt"
GUESSED_TARGETS = "guessed-targets.txt"

# The folder of precompile.py's replicas, here or in the cache. Existing caches hold it under this name.
REPLICAS = "twins"
