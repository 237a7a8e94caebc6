# A service, its PostgreSQL perf db, and workers. docs/operations.md says how to start it.
name: hipfind

x-perf-db: &perf-db
  HIPFIND_DB: postgresql://hipfind@postgres/hipfind
  PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}

x-hipfind: &hipfind
  restart: unless-stopped
  init: true
  stop_grace_period: 30s # longer than the service's drain
  depends_on:
    postgres:
      condition: service_healthy

x-worker: &worker
  <<: *hipfind
  environment: *perf-db
  healthcheck:
    disable: true # a worker listens on no port

services:
  postgres:
    image: postgres:16 # no newer than the images' pg_dump
    restart: unless-stopped
    environment:
      POSTGRES_USER: hipfind
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=hipfind]
      interval: 5s
      start_period: 60s

  service:
    <<: *hipfind
    build: {context: ., target: cpu}
    command: [serve, --device, none]
    environment:
      <<: *perf-db
      HIPFIND_WRITE_TOKENS: ${HIPFIND_WRITE_TOKENS:?choose a token, such as the output of openssl rand -hex 24}
      HIPFIND_READ_TOKENS: ${HIPFIND_READ_TOKENS:-}
    ports:
      - "8642:8642"
    volumes:
      - service:/data

  # For each further GPU, repeat this under another name with hip:1 and so on.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: rocm}
    command: [worker, --device, "hip:0"]
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:-render}"]
    volumes:
      - compile-cache:/data

  cpu-worker:
    <<: *worker
    profiles: [cpu]
    build: {context: ., target: cpu}
    command: [worker, --device, cpu]
    volumes:
      - compile-cache:/data

volumes:
  postgres:
  service:
  compile-cache:
