# For every task of Isaac Lab and mjlab, beneath its agent config.
sac: {preset: flash_sac}
