# ratelimit replay examples/replay/access.log --config examples/replay/limits.yaml --site shop
# The logs beside this file are made up.
limiters:
  login: {limit: 5/15m, algorithm: sliding_window}
  api: {limit: 30/minute, shadow: true}
  partners: 5/minute
sites:
  shop:
    rules:
      - {limiter: login, path: /login, methods: [POST]}
      - {limiter: api, path: /api}
  partners:
    rules:
      - {limiter: partners, path: /api, key: "header:X-API-Key"}
