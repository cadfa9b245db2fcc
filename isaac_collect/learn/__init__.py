"""GAE and PPO."""
