# Rendered from deploy/helm/ratelimit by scripts/render_manifests.py, which overwrites any edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ratelimit
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scheme: https
    spec:
      containers:
      - name: ratelimit
        env:
        - name: RATELIMIT_TLS_CERT
          value: /run/ratelimit-tls/tls.crt
        - name: RATELIMIT_TLS_KEY
          value: /run/ratelimit-tls/tls.key
        livenessProbe:
          httpGet:
            scheme: HTTPS
        readinessProbe:
          httpGet:
            scheme: HTTPS
        volumeMounts:
        - name: tls
          mountPath: /run/ratelimit-tls
          readOnly: true
      volumes:
      - name: tls
        secret:
          secretName: ratelimit-tls
