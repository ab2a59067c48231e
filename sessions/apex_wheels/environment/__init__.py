"""The stage that provides a cell with its Python, its torch, its SDK and its host compiler."""
