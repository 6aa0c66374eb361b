env: batched/simple_world_comm
env_kwargs: {}
settings:
  n_timesteps: 512000
  n_envs: 128
  n_steps: 25
  batch_size: 640
  n_epochs: 3
  learning_rate: lin_4e-3
  gamma: 0.9
  gae_lambda: 0.8
  ent_coef: 0.01
  policy_groups: by_role
seed: 0
command: sb3-marl train --algo mappo --env batched/simple_world_comm --seed 0
score:
  leadadversary: 17.89
  adversary: 17.87
  agent: -10.57
