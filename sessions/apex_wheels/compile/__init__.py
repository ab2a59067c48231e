"""The stage that compiles a prepared tree into the project's own wheel."""
