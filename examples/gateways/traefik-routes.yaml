http:
  routers:
    shop:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [prepare, ratelimit, drop-token]
      service: app
    ratelimit:
      entryPoints: [ask]
      rule: PathPrefix(`/auth/`)
      service: ratelimit
  middlewares:
    prepare:
      headers:
        customRequestHeaders:
          X-RateLimit-Token: '{{ env "GATEWAY_TOKEN" }}'
          # With trustForwardHeader, a visitor could otherwise choose the rule with these.
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
    # While the server is down, visitors get 502. While it hangs, they get 504.
    ratelimit:
      forwardAuth:
        address: http://127.0.0.1:8001/auth/shop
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
    ratelimit:
      loadBalancer:
        serversTransport: ratelimit
        servers:
          - url: http://127.0.0.1:8080
  serversTransports:
    ratelimit:
      maxIdleConnsPerHost: 16
      forwardingTimeouts:
        dialTimeout: 1s
        responseHeaderTimeout: 2s
        idleConnTimeout: 4s # The server closes an idle connection after 5 s.
