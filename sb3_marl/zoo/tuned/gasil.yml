# A catch is rare at first, so this plays many episodes for each round, with noise that keeps a direction.
batched/rescue:
  n_timesteps: 2_700_000
  n_envs: 600
  gradient_steps: 1
  learning_starts: 6000
  buffer_size: 100_000
  learning_rate: 3e-3
  gamma: 0.97
  tau: 0.05
  n_steps: 5
  action_noise: {type: ornstein-uhlenbeck, sigma: 0.3}
  imitation_weight: 1
  ramp_episodes: 3000
  return_bound_decay: 0.95
