"""The stage that turns the project's own wheel into ours, which is named and paired with its torch."""
