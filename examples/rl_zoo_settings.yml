# For rl_zoo_train.py, in RL Zoo's own format.
default:
  policy: MlpPolicy
  n_timesteps: 100000
  n_envs: 8
  learning_rate: lin_0.002
  policy_groups: by_role
  policy_kwargs: dict(net_arch=[64, 64])
