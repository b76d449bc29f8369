{{- if .Values.envoyRules -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ratelimit.name" . }}-envoy-rules
data:
  {{- range $name, $text := .Values.envoyRules }}
  {{ $name }}.yaml: {{ toJson $text }}
  {{- end }}
{{- end }}
