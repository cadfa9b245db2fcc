"""The environment variables through which `isaac-collect run` reaches the script's process."""

# The variable's name. It holds JSON: the settings, the first process's pid, and the path of the marker file `unused`.
PREFIX = "PYTHON_ISAAC_COLLECT"  # mjlab's workers inherit only variables whose names start like this.
