# Values for Envoy Gateway's own chart, gateway-helm, and not for ./ratelimit. Envoy Gateway makes the rate-limit
# Deployment itself, so all that it needs is this server's image. See docs/operating/deploy.md.
global:
  images:
    ratelimit:
      # Where you pushed the image. That chart needs the registry in the name.
      image: registry.example.com/ratelimit-grpc:0.1.0
config:
  envoyGateway:
    rateLimit:
      backend:
        type: Redis
        redis:
          url: redis.redis-system.svc.cluster.local:6379
