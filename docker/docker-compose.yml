# For commands that name this path. The services are those of the file at the root.
name: gradwire

services:
  gradwire:
    extends: { file: ../docker-compose.yml, service: gradwire }
  gradwire-gpu:
    extends: { file: ../docker-compose.yml, service: gradwire-gpu }
  gradwire-head:
    extends: { file: ../docker-compose.yml, service: gradwire-head }
  gradwire-node:
    extends: { file: ../docker-compose.yml, service: gradwire-node }

networks:
  cluster:

volumes:
  state:
