# Visitors come to port 8000, the app is on 3000, and the rate limit server on 8080.
#   cd examples/gateways && GATEWAY_TOKEN=change-me traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  web:
    address: 127.0.0.1:8000
providers:
  file:
    filename: traefik-routes.yaml
