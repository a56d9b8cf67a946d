FROM python:3.11-slim

# As the first process, it lets a signal end the others even before they have a handler.
RUN apt-get update && apt-get install --yes --no-install-recommends tini \
    && rm -r /var/lib/apt/lists/*

COPY pyproject.toml README.md gradwire_server.py /tmp/source/
COPY app /tmp/source/app
# cuda12 or cuda13 makes the GPU image. CUDA's libraries come as wheels, and the driver from the host.
# ray makes that of a cluster, and ray,cuda12 one for both.
ARG EXTRA=
RUN pip install --no-cache-dir "/tmp/source${EXTRA:+[$EXTRA]}" && rm -r /tmp/source

COPY docker/entrypoint.sh /usr/local/bin/gradwire-entrypoint
COPY docker/head.sh /usr/local/bin/gradwire-head
COPY docker/health.py /usr/local/bin/gradwire-health
RUN chmod 755 /usr/local/bin/gradwire-* \
    && useradd --uid 10001 --no-create-home --home-dir /var/lib/gradwire gradwire \
    && install -d -o gradwire -g gradwire -m 700 /var/lib/gradwire

# Kernels are compiled for the processor that runs them, so they are cached in the volume.
ENV GRADWIRE_HOST=0.0.0.0 \
    GRADWIRE_PORT=8000 \
    GRADWIRE_STATE_DIR=/var/lib/gradwire \
    NUMBA_CACHE_DIR=/var/lib/gradwire/cache
USER gradwire
VOLUME /var/lib/gradwire
EXPOSE 8000

HEALTHCHECK --interval=10s --timeout=5s --start-period=180s CMD ["gradwire-health"]
ENTRYPOINT ["tini", "--", "gradwire-entrypoint"]
