# Visitors come to port 8000, the app is on 3000, and the rate limit server on 8080.
#   cd examples/gateways && GATEWAY_TOKEN=change-me traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  web:
    address: 127.0.0.1:8000
  # ForwardAuth always waits 30 s for an answer. So it asks through this port, whose service has timeouts.
  # This needs Traefik 3.7.
  ask:
    address: 127.0.0.1:8001
    forwardedHeaders:
      trustedIPs: [127.0.0.1/32]
      notAppendXForwardedFor: true # Or every visitor would have Traefik's own address.
providers:
  file:
    filename: traefik-routes.yaml
