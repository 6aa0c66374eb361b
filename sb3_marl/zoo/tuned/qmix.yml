batched/simple_spread:
  policy: EntityPolicy
  n_timesteps: 1_996_800
  n_envs: 256
  gradient_steps: 4
  learning_starts: 6400
  buffer_size: 80_000
  learning_rate: lin_3e-3
  gamma: 0.9
  tau: 0.05
  exploration_fraction: 0.1
  exploration_final_eps: 0.03
  policy_groups: shared
  critic_scope: state
  policy_kwargs:
    layer_norm: false
    mixer_width: 16
    # Each landmark is weighed beside the velocity and the other agents, and the strongest signals are kept.
    network_spec:
      - {type: slice, input: observation, of: 18, output: velocity, stop: 2}
      - {type: slice, input: observation, output: landmarks, start: 4, stop: 10, n_entities: 3}
      - {type: slice, input: observation, output: others, start: 10, stop: 14}
      - {type: concat, input: [velocity, others], output: own}
      - {type: concat, input: [own, landmarks]}
      - {type: dense, units: 48}
      - {type: dense, units: 48}
      - {type: entity_pooling, pool: max}
      - {type: concat, input: [own, main]}
      - {type: dense, units: 64}

jaxmarl/3m: &smax
  policy: MlpLstmPolicy
  n_timesteps: 409_600
  n_envs: 128
  gradient_steps: 1
  batch_size: 512
  sequence_length: 8
  burn_in: 2
  td_lambda: 0.6
  learning_starts: 5000
  buffer_size: 100_000
  learning_rate: lin_4e-3
  gamma: 0.99
  tau: 0.05
  max_grad_norm: 10
  exploration_fraction: 0.12
  exploration_final_eps: 0.03
  policy_groups: shared
  critic_scope: state
  policy_kwargs: {net_arch: [], layer_norm: false, agent_index: true}

jaxmarl/2s3z:
  <<: *smax
  n_timesteps: 307_200
  batch_size: 384
