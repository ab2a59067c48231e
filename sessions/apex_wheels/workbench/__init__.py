"""What a kernel developer uses: trees to edit, a shell, watching for edits, and the figures of each kernel."""
