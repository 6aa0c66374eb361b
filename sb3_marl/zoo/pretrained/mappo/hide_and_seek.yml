env: batched/hide_and_seek
env_kwargs: {}
settings:
  policy: EntityLstmPolicy
  n_timesteps: 204800
  n_envs: 64
  n_steps: 40
  sequence_length: 10
  batch_size: 320
  n_epochs: 2
  learning_rate: lin_4e-3
  gamma: 0.9
  gae_lambda: 0.8
  ent_coef: 0.01
  policy_groups: by_role
  critic_scope: self
  policy_kwargs:
    embedding_size: 24
    lstm_hidden_size: 32
seed: 0
command: sb3-marl train --algo mappo --env batched/hide_and_seek --seed 0
score:
  hider: -0.62
  seeker: 0.62
