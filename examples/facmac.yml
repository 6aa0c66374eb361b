# Settings for examples/facmac.py.
batched/simple_spread:
  policy: EntityPolicy
  env_kwargs: {continuous_actions: true}
  n_timesteps: 768_000
  n_envs: 192
  gradient_steps: 2
  learning_starts: 9600
  buffer_size: 60_000
  learning_rate: lin_6e-3
  policy_delay: 2
  gamma: 0.85
  n_steps: 4
  tau: 0.2
  action_noise: {type: gaussian, sigma: 0.4}
  preactivation_penalty: 2e-3
  policy_groups: shared
  policy_kwargs:
    net_arch: {pi: [48], qf: [64, 48]}
    # Each landmark is weighed beside the velocity and the other agents, and the strongest signals are kept.
    network_spec: &landmarks
      - {type: slice, input: observation, of: 18, output: velocity, stop: 2}
      - {type: slice, input: observation, output: landmarks, start: 4, stop: 10, n_entities: 3}
      - {type: slice, input: observation, output: others, start: 10, stop: 14}
      - {type: concat, input: [velocity, others], output: own}
      - {type: concat, input: [own, landmarks]}
      - {type: dense, units: 32}
      - {type: dense, units: 32}
      - {type: entity_pooling, pool: max}
      - {type: concat, input: [own, main]}
    v_network_spec: *landmarks
