# The rules of the Envoy workloads. Give the same file to any server that is measured with --peer.
domain: bench
descriptors:
  - key: user
    rate_limit: {unit: day, requests_per_unit: 1000000000}
  - key: remote_address
    rate_limit: {unit: hour, requests_per_unit: 1000000000}
  - key: path
    rate_limit: {unit: day, requests_per_unit: 1000000000}
  - key: attacker
    rate_limit: {unit: day, requests_per_unit: 1}
