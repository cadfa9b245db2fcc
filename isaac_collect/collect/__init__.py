"""The collector, episode records and evaluation."""
