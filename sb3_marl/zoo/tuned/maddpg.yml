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

# 25,000 episodes, as in the paper. Both sides learn at once.
batched/simple_adversary: &two_sides
  env_kwargs: {continuous_actions: true}
  n_timesteps: 625_000
  n_envs: 200
  gradient_steps: 1
  learning_starts: 5000
  buffer_size: 100_000
  learning_rate: lin_6e-3
  policy_delay: 2
  gamma: 0.9
  tau: 0.15
  preactivation_penalty: 2e-3

batched/simple_tag: *two_sides

# The reward is a squared distance. A smooth critic finds its top more exactly than one of straight pieces.
batched/simple_speaker_listener:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 600_000
  n_envs: 150
  gradient_steps: 1
  learning_starts: 3750
  buffer_size: 30_000
  learning_rate: lin_1e-2
  policy_delay: 2
  gamma: 0.85
  n_steps: 4
  tau: 0.1
  action_noise: {type: gaussian, sigma: 0.2}
  preactivation_penalty: 1e-3
  policy_kwargs: {activation_fn: SiLU}
