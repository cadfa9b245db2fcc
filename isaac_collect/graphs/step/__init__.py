"""Replays calls of unchanged Python code as graphs, where that is proved to give the same result.

One real call is recorded. `tracer` sees what its Python reads, writes and calls, and `tape` sees its torch ops.
`guards` and `effects` turn the reads and writes into a small program, which runs around a `graph` of the ops.
`region` decides when to record, to replay and to audit.
Whatever is not understood makes the code run as it is.
"""
