"""The networks. Start at `actor_critic.py`, which builds the policy, and then read `network.py`.

`building.py` and `network_config.py` turn settings into a network. Its parts are in `inputs.py`, `layers.py`, `rnn/`
and `user_modules.py`, and its action distributions are in `distributions.py` and `bounded.py`. Learners run networks
over a batch through `unroll.py`. `any_policy.py` lets the collector run other kinds of policy, and leads to the files
for those of TorchRL.
"""
