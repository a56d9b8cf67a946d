name: gradwire

services:
  gradwire: &server
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: gradwire-server
    pull_policy: build
    ports:
      - "127.0.0.1:${GRADWIRE_PORT:-8000}:8000"
    volumes:
      - state:/var/lib/gradwire
    environment:
      - GRADWIRE_WORKERS
      - GRADWIRE_THREADS
      - GRADWIRE_MAX_BODY_BYTES
    restart: unless-stopped
    # Longer than the server's 30 s for finishing its calls.
    stop_grace_period: 40s
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

  # In place of the one above: docker compose up gradwire-gpu
  gradwire-gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        EXTRA: ${GRADWIRE_CUDA:-cuda12}
    image: gradwire-server-gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  state:
