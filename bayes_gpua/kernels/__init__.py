"""Array mathematics in numba, with hand-written gradients.

In the loops over a `TileLayout`, a tile has `size` options in each of `width` tasks; `j` and `k`
index options, and `t` indexes tasks.
"""
