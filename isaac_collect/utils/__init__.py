"""Small helpers that any layer may import. They know no env, policy or learner.

Start with `tensors` (the flat dicts that carry all data), `settings` (config fields) and `errors` (input checks).
`devices`, `rng`, `ranks` and `process` deal with the machine. `imports`, `objects` and `patching` deal with the
classes and objects of users and of other libraries.
"""
