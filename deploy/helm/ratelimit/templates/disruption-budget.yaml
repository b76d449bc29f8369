apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ratelimit.name" . | quote }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "ratelimit.selector" . | nindent 6 }}
