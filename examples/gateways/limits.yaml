# GATEWAY_TOKEN=change-me ratelimit serve --config examples/gateways/limits.yaml
http_listen: 127.0.0.1:8080
tokens:
  - {env: GATEWAY_TOKEN, role: use}
remembered_denials: 10_000  # On Redis, a flood of denied requests is answered from memory.

limiters:
  login: 2/hour
  api: 100/minute
sites:
  shop: &shop
    rules:
      - {limiter: login, path: /login, methods: [POST], key: address}
      - {limiter: api, path: /api, key: "header:X-API-Key"}
  shop-nginx:
    <<: *shop
    deny_status: 403 # auth_request takes a 429 for an error.
