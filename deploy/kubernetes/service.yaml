# Rendered from deploy/helm/ratelimit by scripts/render_manifests.py, which overwrites any edit.
apiVersion: v1
kind: Service
metadata:
  name: "ratelimit"
spec:
  selector:
    app.kubernetes.io/name: "ratelimit"
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
