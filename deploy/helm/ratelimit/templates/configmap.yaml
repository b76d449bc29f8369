{{- include "ratelimit.check" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ratelimit.name" . | quote }}
data:
  limits.yaml: |
    {{- include "ratelimit.config" . | trim | nindent 4 }}
