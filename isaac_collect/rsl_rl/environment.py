"""The environment variables through which `isaac-collect run` reaches the script's process."""

PREFIX = "PYTHON_ISAAC_COLLECT"  # mjlab's workers inherit only variables whose names start like this.
