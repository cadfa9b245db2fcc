"""Step graphs: replays calls of unchanged Python code as graphs, where that is proved to give the same result.

Start with `region`, which decides when to record, to replay and to `audit`. A `recording` watches one real call.
`tracer` sees what its Python reads, writes and calls, and `tape` sees its torch ops. `guards` and `effects` turn the
reads and writes into a small program, which runs around a `graph` of the ops.

The tracer follows the task's source. For that one call, `following` swaps in code that `rewriting` has compiled
anew, with one of the `hooks` on every read, write and call. The hooks allow only what they understand or what
`trusted` lists. Anything else ends the `proof`, and the code runs as it is. `meter` counts launches for the profiler.
"""
