FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY ratelimit ratelimit
COPY server server
COPY clients/python clients/python
RUN python -m venv /opt/ratelimit && /opt/ratelimit/bin/pip install --no-cache-dir '.[fast,otel,postgres]'

FROM python:3.11-slim
COPY --from=build /opt/ratelimit /opt/ratelimit
# Envoy Gateway runs this path with no arguments. The real command comes before it on PATH.
RUN printf '#!/bin/sh\nexec /opt/ratelimit/bin/ratelimit serve --envoy-env "$@"\n' > /bin/ratelimit \
    && chmod 755 /bin/ratelimit
ENV PATH=/opt/ratelimit/bin:$PATH
# Workers share a directory, and this one can be written in under a read-only root.
ENV TMPDIR=/dev/shm
# The memory store is kept here. A volume can be written in under a read-only root.
RUN install -d -o 10001 -g 0 -m 770 /var/lib/ratelimit
ENV XDG_STATE_HOME=/var/lib
VOLUME /var/lib/ratelimit
# A number, because Kubernetes cannot tell whether a name is root.
USER 10001:10001
EXPOSE 50051 8080
# No shell stands between SIGTERM and the server.
ENTRYPOINT ["ratelimit"]
# The addresses are flags, because as variables they would beat those that `serve --envoy-env` reads.
CMD ["serve", "--config=/etc/ratelimit/limits.yaml", "--listen=0.0.0.0:50051", "--http-listen=0.0.0.0:8080"]
