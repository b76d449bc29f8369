# The Envoy workload's rule. Give the same file to any server that is measured with --peer.
domain: bench
descriptors:
  - key: user
    rate_limit: {unit: day, requests_per_unit: 1000000000}
