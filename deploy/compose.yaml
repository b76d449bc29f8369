# Envoy limits the requests to `app` by the rules of examples/envoy, counted in Redis. See docs/operating/deploy.md.
name: ratelimit

services:
  ratelimit:
    build: ..
    command:
      - serve
      - --config=/etc/ratelimit/limits.yaml
      - --envoy-config=/etc/ratelimit/rules.yaml
      - --store=redis://redis:6379/0
      - --listen=0.0.0.0:50051
      - --http-listen=0.0.0.0:8080
    volumes:
      # The directory, because a mounted file would not follow an editor that replaces it.
      - ../examples/envoy:/etc/ratelimit:ro
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8080:8080
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 5s
    depends_on:
      redis: {condition: service_healthy}

  redis:
    image: redis:7
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  envoy:
    image: envoyproxy/envoy:v1.40.2
    volumes:
      - ./envoy.yaml:/etc/envoy/envoy.yaml:ro
    ports:
      - 127.0.0.1:10000:10000
    depends_on:
      ratelimit: {condition: service_healthy}
      app: {condition: service_started}

  # Stands in for your application.
  app:
    image: nginx:stable-alpine
