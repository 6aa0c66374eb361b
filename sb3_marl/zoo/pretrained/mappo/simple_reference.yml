env: batched/simple_reference
env_kwargs: {}
settings:
  n_timesteps: 1024000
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
command: sb3-marl train --algo mappo --env batched/simple_reference --seed 0
score:
  agent: -10.49
