"""The verify widths that FlashAttention 3 computes at least cost on Hopper, in both engines.

Its kernel gives each KV head one tile of query rows: a request's tokens times the query heads that
share that KV head. It takes a tile of 64 rows if the longest query that a step may have fits one,
and else a tile of 128 or 192 rows for every request. So under a graph for ragged steps, the widest
draft that is allowed sets the cost of attention for requests with no draft too.
"""

_SMALL_TILE, _SMALL_TILE_HEAD_SIZES = 64, (64, 128)
# On recorded text this width loses at most 4% of the speed-up. Width 5 loses up to 10%.
_MIN_USEFUL_WIDTH = 8
# With 16 query heads for each KV head, a 17th token would begin another large tile.
_WHOLE_TILES_WIDTH = 16


def widest_fast_step(query_heads: int, kv_heads: int, head_size: int) -> int | None:
    """The widest step that a server should have by default, if any. The heads are one rank's."""
    if head_size not in _SMALL_TILE_HEAD_SIZES:
        return None
    width = _SMALL_TILE // max(query_heads // kv_heads, 1)
    return width if width >= _MIN_USEFUL_WIDTH else _WHOLE_TILES_WIDTH
