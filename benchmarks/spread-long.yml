# IPPO's tuned settings of batched/simple_spread, for a longer run with larger networks.
n_timesteps: 12_288_000
n_envs: 512
n_steps: 25
batch_size: 1280
n_epochs: 2
learning_rate: lin_6e-3
gamma: 0.86
gae_lambda: 0.8
ent_coef: {start: 0.015, end: 0}
policy_groups: shared
policy_kwargs:
  net_arch: {pi: [128, 96], vf: [96, 64]}
  activation_fn: ReLU
  log_std_init: 0
  features_extractor_class: SpreadDistances
  share_features_extractor: true
  normalize_observations: false
