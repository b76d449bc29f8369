# Rendered from deploy/helm/ratelimit by scripts/render_manifests.py, which overwrites any edit.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "ratelimit"
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: "ratelimit"
