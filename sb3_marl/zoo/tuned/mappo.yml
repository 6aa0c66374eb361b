batched/hide_and_seek:
  policy: EntityLstmPolicy
  n_timesteps: 204_800
  n_envs: 64
  n_steps: 40
  sequence_length: 10
  batch_size: 320
  n_epochs: 2
  learning_rate: lin_4e-3
  gamma: 0.9
  gae_lambda: 0.8
  policy_groups: by_role
  critic_scope: self
  policy_kwargs: {embedding_size: 24, lstm_hidden_size: 32}

# The published scores add up both players' rewards.
lbforaging:Foraging-8x8-2p-2f-coop-v3:
  n_timesteps: 2_560_000
  n_envs: 128
  n_steps: 50
  batch_size: 800
  n_epochs: 3
  learning_rate: {start: 2e-3, end: 5e-4}
  policy_groups: shared
