# The volume is named after the project, so this name must not change.
name: gradwire

services:
  gradwire: &server
    build:
      context: .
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
      context: .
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

  # In place of the first: RAY_AUTH_TOKEN=... docker compose up gradwire-head gradwire-node
  # Only the server's port is published. Ray's are open to this network alone, and need the token.
  gradwire-head: &ray
    <<: *server
    profiles: [cluster]
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        EXTRA: ray
    image: gradwire-server-ray
    hostname: gradwire-head
    entrypoint: [tini, --, gradwire-head]
    networks: [cluster]
    environment:
      - RAY_AUTH_MODE=token
      - RAY_AUTH_TOKEN
      - GRADWIRE_WORKERS
      - GRADWIRE_HEAD_CPUS
      - GRADWIRE_MAX_BODY_BYTES
    # Ray's object store.
    shm_size: ${GRADWIRE_SHM:-4gb}

  gradwire-node:
    <<: *ray
    # The head's layers under a tag of its own, as two builds of one tag collide.
    image: gradwire-server-ray-node
    hostname: ""
    entrypoint: [tini, --, gradwire-server, node, --join, "gradwire-head:6379"]
    depends_on: [gradwire-head]
    deploy:
      replicas: ${GRADWIRE_NODES:-2}
    ports: []
    # Its own, for compiled kernels.
    volumes:
      - /var/lib/gradwire
    healthcheck:
      disable: true

networks:
  cluster:

volumes:
  state:
