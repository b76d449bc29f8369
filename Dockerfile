FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY ratelimit ratelimit
COPY server server
COPY clients/python clients/python
RUN python -m venv /opt/ratelimit && /opt/ratelimit/bin/pip install --no-cache-dir '.[fast,otel]'

FROM python:3.11-slim
COPY --from=build /opt/ratelimit /opt/ratelimit
ENV PATH=/opt/ratelimit/bin:$PATH
# Not RATELIMIT_TRANSPORT, which would beat a `transport` in the mounted file.
ENV RATELIMIT_PREFER_FAST=true
# A number, because Kubernetes cannot tell whether a name is root.
USER 10001:10001
EXPOSE 50051 8080
# No shell stands between SIGTERM and the server.
ENTRYPOINT ["ratelimit"]
# The addresses are flags, because as variables they would beat those that `serve --envoy-env` reads.
CMD ["serve", "--config=/etc/ratelimit/limits.yaml", "--listen=0.0.0.0:50051", "--http-listen=0.0.0.0:8080"]
