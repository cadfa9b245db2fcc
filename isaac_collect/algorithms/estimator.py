"""The estimator's settings. Its networks are in `policy/estimator.py`, and its learner is in `learn/learner.py`."""

from isaac_collect.policy.estimator import EstimatorConfig

__all__ = ["EstimatorConfig"]
