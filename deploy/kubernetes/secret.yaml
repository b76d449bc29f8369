# Fill in a copy, outside version control. The server refuses to start while a token is empty.
apiVersion: v1
kind: Secret
metadata:
  name: ratelimit
stringData:
  use-token: ""
  admin-token: ""
  store: redis://redis:6379/0
