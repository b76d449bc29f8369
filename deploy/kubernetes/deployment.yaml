# Rendered from deploy/helm/ratelimit by scripts/render_manifests.py, which overwrites any edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "ratelimit"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: "ratelimit"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "ratelimit"
      annotations:
        prometheus.io/port: "8080"
        prometheus.io/scrape: "true"
    spec:
      automountServiceAccountToken: false
      # A Service's variables would start with RATELIMIT_, as the server's settings do.
      enableServiceLinks: false
      # Longer than drain_delay and the draining together.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: "ratelimit"
      containers:
        - name: ratelimit
          image: "ratelimit-grpc:0.1.0"
          args:
            - serve
            - --config=/etc/ratelimit/limits.yaml
            - --listen=0.0.0.0:50051
            - --http-listen=0.0.0.0:8080
          env:
            - name: RATELIMIT_STORE
              valueFrom:
                secretKeyRef: {name: "ratelimit", key: store}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 5
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 500m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: a file mounted that way never changes, so it would never reload.
          volumeMounts:
            - {name: config, mountPath: /etc/ratelimit, readOnly: true}
            - {name: secrets, mountPath: /run/ratelimit, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: "ratelimit"}}
        - {name: secrets, secret: {secretName: "ratelimit"}}
        - {name: tmp, emptyDir: {}}
