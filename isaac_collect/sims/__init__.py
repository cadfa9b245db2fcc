"""The adapters of Isaac Lab and mjlab. Only these files know the simulators' internals."""
