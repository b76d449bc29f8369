{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ratelimit.name" . }}-dashboard
  labels:
    {{- toYaml .Values.dashboard.labels | nindent 4 }}
data:
  ratelimit.json: |
    {{- .Files.Get "files/grafana-dashboard.json" | trim | nindent 4 }}
{{- end }}
