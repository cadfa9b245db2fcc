"""The adapters of Isaac Lab and mjlab."""
