{{- $name := include "ratelimit.name" . -}}
{{- $secret := .Values.secretName | default $name -}}
{{- $tls := .Values.tls -}}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080" -}}
{{- if $tls.secretName }}{{ $_ := set $annotations "prometheus.io/scheme" "https" }}{{ end -}}
{{- /* The Secrets to mount, by the name of their volume. One with a `key` shows the pod that key alone. */ -}}
{{- $secrets := dict -}}
{{- range $volume, $source := dict
  "tls" (dict "name" $tls.secretName)
  "client-ca" $tls.clientCASecret
  "redis-password" .Values.redis.passwordSecret
  "redis-ca" .Values.redis.caSecret
}}{{ if $source.name }}{{ $_ := set $secrets $volume $source }}{{ end }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ quote $name }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "ratelimit.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ratelimit.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        {{- mergeOverwrite $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service's variables would start with RATELIMIT_, as the server's settings do.
      enableServiceLinks: false
      # Longer than drain_delay and the draining together.
      terminationGracePeriodSeconds: {{ add .Values.drainDelaySeconds 25 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "ratelimit.selector" . | nindent 14 }}
      {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}{{ dict $field $value | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - {name: {{ quote . }}}
        {{- end }}
      {{- end }}
      containers:
        - name: ratelimit
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args:
            - serve
            - --config=/etc/ratelimit/limits.yaml
            - --listen=0.0.0.0:50051
            - --http-listen=0.0.0.0:8080
            {{- if .Values.envoyRules }}
            - --envoy-config=/etc/envoy-rules
            {{- end }}
          env:
            - name: RATELIMIT_STORE
              {{- if .Values.redis.url }}
              value: {{ include "ratelimit.store" . | quote }}
              {{- else }}
              valueFrom:
                secretKeyRef: {name: {{ quote $secret }}, key: store}
              {{- end }}
            {{- if $tls.secretName }}
            - {name: RATELIMIT_TLS_CERT, value: /run/ratelimit-tls/tls.crt}
            - {name: RATELIMIT_TLS_KEY, value: /run/ratelimit-tls/tls.key}
            {{- end }}
            {{- if $tls.clientCASecret.name }}
            - {name: RATELIMIT_TLS_CLIENT_CA, value: /run/ratelimit-client-ca/{{ $tls.clientCASecret.key }}}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          {{- /* TLS covers the HTTP port too. The kubelet does not verify the certificate. */}}
          {{- range $probe, $path := dict "livenessProbe" "/healthz" "readinessProbe" "/readyz" }}
          {{ $probe }}:
            httpGet: {path: {{ $path }}, port: http{{ if $tls.secretName }}, scheme: HTTPS{{ end }}}
            {{- with get $.Values $probe }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: a file mounted that way never changes, so it would never reload.
          volumeMounts:
            - {name: config, mountPath: /etc/ratelimit, readOnly: true}
            {{- if .Values.tokens }}
            - {name: secrets, mountPath: /run/ratelimit, readOnly: true}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.envoyRules }}
            - {name: envoy-rules, mountPath: /etc/envoy-rules, readOnly: true}
            {{- end }}
            {{- range $volume, $_ := $secrets }}
            - {name: {{ $volume }}, mountPath: /run/ratelimit-{{ $volume }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: config, configMap: {name: {{ quote $name }}}}
        {{- if .Values.tokens }}
        - {name: secrets, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.envoyRules }}
        - {name: envoy-rules, configMap: {name: {{ $name }}-envoy-rules}}
        {{- end }}
        {{- range $volume, $source := $secrets }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $source.name }}
            {{- with $source.key }}
            items: [{key: {{ quote . }}, path: {{ quote . }}}]
            {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
