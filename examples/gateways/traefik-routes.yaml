http:
  routers:
    shop:
      rule: PathPrefix(`/`)
      middlewares: [prepare, ratelimit, drop-token]
      service: app
  middlewares:
    prepare:
      headers:
        customRequestHeaders:
          X-RateLimit-Token: '{{ env "GATEWAY_TOKEN" }}'
          # With trustForwardHeader, a visitor could otherwise choose the rule with these.
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
    # While the server is down, visitors get 500.
    ratelimit:
      forwardAuth:
        address: http://127.0.0.1:8080/auth/shop
        trustForwardHeader: false
    # The app must not see the token.
    drop-token:
      headers:
        customRequestHeaders:
          X-RateLimit-Token: ""
  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
