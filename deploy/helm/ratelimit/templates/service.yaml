apiVersion: v1
kind: Service
metadata:
  name: {{ include "ratelimit.name" . | quote }}
spec:
  selector:
    {{- include "ratelimit.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
