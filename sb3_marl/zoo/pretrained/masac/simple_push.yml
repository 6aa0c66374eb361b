env: batched/simple_push
env_kwargs:
  continuous_actions: true
settings:
  n_timesteps: 400000
  n_envs: 200
  gradient_steps: 1
  learning_starts: 5000
  buffer_size: 100000
  learning_rate: lin_6e-3
  policy_delay: 2
  gamma: 0.9
  tau: 0.08
  policy_kwargs:
    n_critics: 1
seed: 0
command: sb3-marl train --algo masac --env batched/simple_push --seed 0
score:
  adversary: -1.82
  agent: -6.31
