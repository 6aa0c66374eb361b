batched/simple_spread:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 2_560_000
  n_envs: 256
  n_steps: 25
  batch_size: 640
  n_epochs: 2
  learning_rate: lin_8e-3
  gamma: 0.86
  gae_lambda: 0.8
  ent_coef: {start: 0.015, end: 0}
  policy_groups: shared
  policy_kwargs:
    activation_fn: ReLU
    log_std_init: 0
    features_extractor_class: SpreadDistances
    share_features_extractor: true
    normalize_observations: false

batched/traffic_junction:
  env_kwargs: {level: medium}
  n_timesteps: 2_048_000
  n_envs: 64
  n_steps: 40
  batch_size: 256
  n_epochs: 2
  learning_rate: lin_6e-3
  gamma: 0.9
  gae_lambda: 0.3
  policy_groups: shared
  policy_kwargs:
    message_size: 32
    share_features_extractor: true  # So that the critic hears the messages too.
    layer_norm: true
