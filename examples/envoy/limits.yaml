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

  tokens: 1_000/day
