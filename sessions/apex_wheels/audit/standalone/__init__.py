"""Scripts for a cell's own interpreter. They import nothing from this package."""
