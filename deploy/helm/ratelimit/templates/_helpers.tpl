{{- define "ratelimit.name" -}}
{{- $suffix := ternary "" "-ratelimit" (contains "ratelimit" .Release.Name) -}}
{{- .Values.fullnameOverride | default (print .Release.Name $suffix) -}}
{{- end }}

{{/* A Deployment's selector cannot change, so a second label would stop an upgrade of deploy/kubernetes. */}}
{{- define "ratelimit.selector" -}}
app.kubernetes.io/name: {{ include "ratelimit.name" . | quote }}
{{- end }}

{{/* redis.url, with the options that name the mounted password and authority. */}}
{{- define "ratelimit.store" -}}
{{- $redis := .Values.redis -}}
{{- $options := list -}}
{{- if $redis.passwordSecret.name -}}
  {{- $options = append $options (print "password_file=/run/ratelimit-redis-password/" $redis.passwordSecret.key) -}}
{{- end -}}
{{- if $redis.caSecret.name -}}
  {{- $options = append $options (print "ssl_ca_certs=/run/ratelimit-redis-ca/" $redis.caSecret.key) -}}
{{- end -}}
{{- $redis.url -}}
{{- if $options }}{{ ternary "&" "?" (contains "?" $redis.url) }}{{ join "&" $options }}{{ end -}}
{{- end }}

{{- define "ratelimit.config" -}}
# Time for the Service to stop sending new connections to a pod that is about to drain.
drain_delay: {{ .Values.drainDelaySeconds }}s
log_format: {{ .Values.logFormat }}
{{- with .Values.tokens }}
tokens:
{{- range $token := . }}
  - {file: /run/ratelimit/{{ .key }}, role: {{ .role }}
  {{- range $scope, $names := pick $token "limiters" "domains" }}, {{ $scope }}: {{ toJson $names }}{{ end -}} }
{{- end }}
{{- end }}
{{ regexReplaceAll "\\A((?:\\s*#.*\\n)*)\\s*---[ \\t]*\\n" (replace "\r\n" "\n" .Values.config) "${1}" }}
{{- end }}

{{/* Refuses the values that pass the schema, but would stop the pod or be ignored by it. */}}
{{- define "ratelimit.check" -}}
{{- $config := fromYaml .Values.config -}}
{{- with $config.Error }}{{ fail (print "config is not a YAML mapping: " .) }}{{ end -}}
{{- $owners := dict
  "store" "set redis.url, or the Secret's key `store`"
  "snapshot" "the pods count in a shared store, which keeps its own data"
  "tokens" "set the value `tokens`"
  "drain_delay" "set drainDelaySeconds"
  "log_format" "set logFormat"
  "envoy_config" "set envoyRules"
  "tls_cert" "set tls.secretName"
  "tls_key" "set tls.secretName"
  "tls_client_ca" "set tls.clientCASecret"
  "listen" "the pod serves gRPC on port 50051"
  "http_listen" "the pod serves HTTP on port 8080"
-}}
{{- range $key, $instead := $owners -}}
  {{- if hasKey $config $key }}{{ fail (printf "config cannot have `%s`: %s" $key $instead) }}{{ end -}}
{{- end -}}
{{- $whole := fromYaml (include "ratelimit.config" .) -}}
{{- range $key, $_ := $config -}}
  {{- if not (hasKey $whole $key) -}}
    {{- fail "config must start each of its top keys on a line of its own, not indented" -}}
  {{- end -}}
{{- end -}}
{{- if not (or $config.limiters .Values.envoyRules) -}}
  {{- fail "there is nothing to serve: give config some `limiters`, or set envoyRules" -}}
{{- end -}}

{{- $redis := .Values.redis -}}
{{- /* A password may hold a / or an @ that was not percent-encoded. */ -}}
{{- if regexMatch "://.*:.*@|[?&](\\w+_)?password=" $redis.url -}}
  {{- fail "redis.url holds a password, which the Deployment would show: set redis.passwordSecret, or put the URL in the Secret's key `store`" -}}
{{- end -}}
{{- if and $redis.passwordSecret.name (not $redis.url) }}{{ fail "redis.passwordSecret needs redis.url" }}{{ end -}}
{{- if and $redis.caSecret.name (not (hasPrefix "rediss" $redis.url)) -}}
  {{- fail "redis.caSecret needs a redis.url that starts with rediss" -}}
{{- end -}}
{{- if and .Values.tls.clientCASecret.name (not .Values.tls.secretName) -}}
  {{- fail "tls.clientCASecret needs tls.secretName" -}}
{{- end -}}
{{- if and $config.tls_client_san (not .Values.tls.clientCASecret.name) -}}
  {{- fail "config's `tls_client_san` needs tls.clientCASecret" -}}
{{- end -}}
{{- if hasKey .Values.podLabels "app.kubernetes.io/name" -}}
  {{- fail "podLabels cannot have app.kubernetes.io/name, by which the Service finds the pods" -}}
{{- end -}}
{{- end }}
