# Separate actors settle on one fixed landmark each. A shared one has to learn to take the nearest that is free.
batched/simple_spread:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 672_000
  n_envs: 192
  gradient_steps: 4
  learning_starts: 4800
  buffer_size: 80_000
  learning_rate: lin_3e-3
  policy_delay: 3
  gamma: 0.87
  tau: 0.07
  action_noise: {type: gaussian, sigma: 0.4}
  preactivation_penalty: 2e-3
  policy_groups: shared
  critic_groups: independent
  policy_kwargs: {net_arch: {pi: [96, 64], qf: [128, 64]}}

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
