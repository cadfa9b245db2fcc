"""The parts of learning that know no algorithm.

Start at `Learner.update` in `learner.py`. It draws on `minibatches.py` for the samples, `update.py` for each gradient
step, and `optimizer.py`. `algorithm.py` says what a run asks of any learner, and `extension.py` how an option joins
one. `config.py` has the shared settings, `gae.py` the advantages, and `replay.py` the replay buffer.
"""
