# Rendered from deploy/helm/ratelimit by scripts/render_manifests.py, which overwrites any edit.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "ratelimit"
data:
  limits.yaml: |
    # Time for the Service to stop sending new connections to a pod that is about to drain.
    drain_delay: 5s
    log_format: json
    tokens:
      - {file: /run/ratelimit/use-token, role: use}
      - {file: /run/ratelimit/admin-token, role: admin}
    remembered_denials: 10_000  # A flood of denied calls is answered from memory.
    limiters:
      api: {limit: 100/minute, burst: 200}
      login: {algorithm: sliding_window, limit: 5/15m, fail: closed}
