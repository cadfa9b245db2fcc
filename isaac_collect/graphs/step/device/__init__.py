"""The device's side of a call: its torch calls go on a `tape`, which a `graph` cuts into stretches and replays.

`torch_calls` puts each call on the tape in a form that can be captured, and `watcher` sees whether it waits. A
`stretch` keeps a CUDA graph for each count, and the tensors that pass between stretches lie in `homes`.
"""
