"""From a tested wheel to a pip index.

Each command has a module to start from: `publication`, `yank`, `prune` and `verification`. All of them change an index
in one order: they add facts to the log (`fact_log`), derive the `catalog` from the log, and render the `pages`,
the `requirements` files and the `front_page` from the catalog. A `store` is the folder or bucket that holds all this.
"""
