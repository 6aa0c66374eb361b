batched/simple_spread:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 1_536_000
  n_envs: 256
  gradient_steps: 4
  learning_starts: 6400
  buffer_size: 80_000
  learning_rate: lin_5e-3
  actor_learning_rate: lin_4e-3
  policy_delay: 2
  gamma: 0.9
  tau: 0.05
  action_noise: {type: gaussian, sigma: 0.4}
  preactivation_penalty: 2e-3

# A fall comes long after the step that causes it, so this looks further ahead than the defaults do.
sisl/multiwalker-v10:
  n_timesteps: 64_000
  n_envs: 8
  gradient_steps: 1
  learning_rate: {start: 1e-3, end: 1e-4}
  policy_delay: 2
  gamma: 0.99
  n_steps: 10
  tau: 0.05
  policy_groups: shared
  critic_groups: independent
