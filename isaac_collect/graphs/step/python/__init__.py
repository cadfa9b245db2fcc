"""The Python side of a call: what it reads becomes `guards`, and what it writes becomes `effects`.

Start with `tracer`, which follows the task's source. For one call, `following` swaps in code that `rewriting` has
compiled anew, with one of the `hooks` on every read, write and call. The tracer allows only what it understands or
what `trusted` lists. It leaves attributes to `attributes`, torch's calls and the builtins to `known_calls`, and Warp
to an adapter's `library`. `history` learns what keeps changing, and `numbers` computes with the symbols for that.
"""
