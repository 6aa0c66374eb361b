batched/simple_spread:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 600_000
  n_envs: 192
  gradient_steps: 4
  learning_starts: 4800
  buffer_size: 80_000
  learning_rate: lin_3e-3
  policy_delay: 3
  gamma: 0.87
  tau: 0.03
  policy_groups: shared
  critic_groups: independent
  policy_kwargs: {net_arch: {pi: [96, 64], qf: [128, 64]}, n_critics: 1}

batched/simple_push:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 400_000
  n_envs: 200
  gradient_steps: 1
  learning_starts: 5000
  buffer_size: 100_000
  learning_rate: lin_6e-3
  policy_delay: 2
  gamma: 0.9
  tau: 0.08
  policy_kwargs: {n_critics: 1}
