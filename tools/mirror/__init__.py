"""Local stand-ins for GitHub and AMD's index, made of real packages. See docs/how-to/develop.md.

The indexes have AMD's nightly and stable layouts, with their missing Pythons, missing hashes and 403 answers. Every
torch but 2.9.1 is a placeholder. The 2021 source builds two ops, or more with `env.APEX_EXTRA_OPS = "1"` in its recipe.
Make the mirror again after you move its folder. Its downloads lie in mirror/ of the cache, and can be deleted.
"""
