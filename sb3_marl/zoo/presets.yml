# The settings of the systems that these algorithms come from. What a source does not state keeps our default.

# Lowe et al. 2017, arXiv 1706.02275. For MADDPG.
lowe2017:
  learning_rate: 0.01
  tau: 0.01
  gamma: 0.95
  batch_size: 1024
  train_freq: 100
  gradient_steps: 1
  n_steps: 1
  other_actions: replay
  policy_kwargs: {net_arch: [64, 64], normalize_observations: false, normalize_rewards: false}

# github.com/adolfogonzalez3/maddpg. For MADDPG and MATD3.
gonzalez:
  learning_rate: 1e-4
  tau: 0.005
  n_steps: 1
  other_actions: current

# github.com/svnerd/deep_rl. For MADDPG.
svnerd:
  learning_rate: 4e-4
  tau: 0.001
  gamma: 0.99
  batch_size: 128
  n_steps: 1
  other_actions: current
  preactivation_penalty: 0
  action_noise: {type: ornstein-uhlenbeck, theta: 0.15, sigma: 0.15, dt: 1, decay: 0.9995, sigma_min: 0.05}
  policy_kwargs: {net_arch: [256, 128], normalize_observations: false, normalize_rewards: false}

# Intel's Coach, after Lillicrap et al. 2015, arXiv 1509.02971. For DDPG.
coach:
  learning_rate: 1e-3
  actor_learning_rate: 1e-4
  tau: 0.001
  gamma: 0.99
  batch_size: 64
  gradient_steps: -1
  n_steps: 1
  preactivation_penalty: 0
  action_noise: {type: ornstein-uhlenbeck, theta: 0.15, sigma: 0.2, dt: 0.01}
  policy_kwargs: {late_actions: true, normalize_observations: false, normalize_rewards: false}

# Hao et al. 2019, arXiv 1909.11468, as in the released code (github.com/tjuHaoXiaotian/GASIL). For GASIL.
hao2019:
  learning_rate: 1e-3
  actor_learning_rate: 0.01
  tau: 0.01
  gamma: 0.99
  batch_size: 1024
  train_freq: 60
  gradient_steps: 1
  n_steps: 1
  ramp_episodes: 12_000
  replay_buffer_class: PrioritizedReplayBuffer
  policy_kwargs:
    net_arch: [32, 32]
    activation_fn: LeakyReLU
    optimizer_kwargs: {betas: [0.5, 0.9], weight_decay: 1e-6}
    normalize_observations: false
    normalize_rewards: false

# The independent Q-learners of github.com/svnerd/deep_rl. For IDQN.
svnerd-dqn:
  gamma: 0.95
  tau: 0.1
  n_steps: 1
  double_q: false
  exploration_decay: 0.995
  exploration_final_eps: 0.001
  policy_kwargs: {layer_norm: false, normalize_observations: false, normalize_rewards: false}
