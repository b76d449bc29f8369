# The limiters that rules.yaml names. From the top of the clone, after `. .venv/bin/activate`,
# run each of these in its own terminal:
#
#   ratelimit serve --config examples/envoy/limits.yaml --envoy-config examples/envoy/rules.yaml
#   envoy -c examples/envoy/envoy.yaml --disable-hot-restart
#   curl -i -H 'x-user: ann' http://127.0.0.1:10000/

remembered_denials: 10_000  # On Redis, a flood of denied requests is answered from memory.

limiters:
  search:
    limit: 6/minute
    burst: 2

  # A bucket, so that a debt is paid off as it refills. `1_000/day` alone starts again at midnight.
  tokens: {algorithm: token_bucket, limit: 1_000/day}
