# docs/operating/deploy.md explains these. With none changed, the chart renders deploy/kubernetes.

# The name of the Service and the other objects. By default the release's, with "-ratelimit" unless it has that word.
fullnameOverride: ""

image:
  repository: ratelimit-grpc
  tag: "" # By default the chart's appVersion.
  pullPolicy: ""
  pullSecrets: [] # Names of Secrets.

replicas: 2

# The server's configuration file: `--set-file config=limits.yaml`. It is text, because Helm would merge a map with
# these limiters, and would read a limiter called `no` as false.
config: |
  remembered_denials: 10_000  # A flood of denied calls is answered from memory.
  limiters:
    api: {limit: 100/minute, burst: 200}
    login: {algorithm: sliding_window, limit: 5/15m, fail: closed}

# Rules for Envoy, as text, by a name of your choice: `--set-file envoyRules.shop=rules.yaml`.
envoyRules: {}

# Your Secret, which holds the tokens, and the key `store` (a Redis or Postgres URL) unless redis.url is set.
# By default it has the Service's name.
secretName: ""

# Each names a key of that Secret, and may have `limiters` and `domains`. With none, anyone may ask and nobody may reset.
tokens:
  - {key: use-token, role: use}
  - {key: admin-token, role: admin}

redis:
  url: "" # With no password in it.
  passwordSecret: {name: "", key: password}
  caSecret: {name: "", key: ca.crt} # For a rediss:// URL with a private authority.

tls:
  secretName: "" # A Secret with tls.crt and tls.key. It turns TLS on for both ports.
  clientCASecret: {name: "", key: ca.crt} # Mutual TLS.

dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"} # What Grafana's sidecar looks for.

drainDelaySeconds: 5
logFormat: json

livenessProbe: {initialDelaySeconds: 5, timeoutSeconds: 3}
readinessProbe: {periodSeconds: 2, timeoutSeconds: 2}

resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1Gi}

# These go into the pod as they are.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
