env: batched/simple_crypto
env_kwargs:
  continuous_actions: true
settings:
  n_timesteps: 300000
  n_envs: 200
  gradient_steps: 1
  learning_starts: 5000
  buffer_size: 50000
  learning_rate: lin_4e-3
  gamma: 0.7
  tau: 0.15
seed: 0
command: sb3-marl train --algo matd3 --env batched/simple_crypto --seed 0
score:
  eve: -7.95
  bob: 7.3
  alice: 7.3
