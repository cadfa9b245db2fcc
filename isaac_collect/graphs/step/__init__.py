"""Step graphs: replays calls of unchanged Python code as graphs, where that is proved to give the same result.

Start with `region`, which decides when to record, to replay and to `audit`. A `recording` watches one real call. In
`python/`, a tracer sees what its Python reads and writes, and in `device/` a tape takes its torch calls. Counts and
counters are `symbols` on both sides. Whatever is not understood ends the `proof`, and the code runs as it is.
"""
