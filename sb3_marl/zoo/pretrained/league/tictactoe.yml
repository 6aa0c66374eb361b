env: batched/tictactoe
env_kwargs: {}
settings:
  n_timesteps: 8000000
  n_envs: 512
  batch_size: 512
  n_epochs: 2
  learning_rate: lin_3e-3
  gamma: 0.9
  ent_coef: 0.25
  anchor_coef: 0
  policy_kwargs:
    net_arch:
    - 128
    - 64
seed: 0
command: sb3-marl train --algo league --env batched/tictactoe --seed 0
score:
  player: 0.85
