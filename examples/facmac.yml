# Settings for examples/facmac.py.
batched/simple_spread:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 288_000
  n_envs: 192
  gradient_steps: 4
  learning_starts: 4800
  buffer_size: 80_000
  learning_rate: lin_3e-3
  policy_delay: 2
  gamma: 0.87
  tau: 0.1
  action_noise: {type: gaussian, sigma: 0.4}
  preactivation_penalty: 2e-3
  policy_groups: shared
