"""A name becomes an env: the registry, and how each simulator is started and shown."""
