# The three services and Jaeger, on a CPU. MODEL chooses the model, and DRAFT may name its drafter.
#   docker compose up --build --scale target=2 --scale draft=2
# Gateways need a port each:
#   HTTP_PORT=8000-8001 GRPC_PORT=50051-50052 docker compose up --build --scale gateway=2
name: draftwire

x-unprivileged: &unprivileged
  user: "10001"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *unprivileged
  build: .
  init: true
  restart: on-failure
  # Above --drain-timeout, which is 25.
  stop_grace_period: 35s
  environment: &environment
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
    # Passed through when set.
    OTEL_TRACES_SAMPLER:
    OTEL_TRACES_SAMPLER_ARG:
    HF_TOKEN:

x-worker: &worker
  <<: *service
  volumes:
    - models:/models

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 3
  # The first start downloads the weights.
  start_period: 60m

services:
  target:
    <<: *worker
    command: [target, "${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}", --host, 0.0.0.0, --port, "50052"]
    environment:
      <<: *environment
      DRAFTWIRE_REVISION: ${REVISION:-}
      # It outlasts a restart of the container, but not a new one.
      DRAFTWIRE_REVISION_FILE: /tmp/revision
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, --address, "127.0.0.1:50052"]

  draft:
    <<: *worker
    command:
      - draft
      - ${DRAFT:-auto}
      - --target-model
      - ${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --host
      - 0.0.0.0
      - --port
      - "50053"
    environment:
      <<: *environment
      DRAFTWIRE_TARGET_REVISION: ${REVISION:-}
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, --address, "127.0.0.1:50053"]

  gateway:
    <<: *service
    command:
      - gateway
      - --target-address
      - target:50052
      - --draft-address
      - draft:50053
      - --host
      - 0.0.0.0
      - --grpc-port
      - "50051"
      - --port
      - "8000"
    environment:
      <<: *environment
      DRAFTWIRE_API_KEY:
    ports:
      - 127.0.0.1:${GRPC_PORT:-50051}:50051
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
    depends_on:
      target:
        condition: service_healthy
      draft:
        condition: service_started
    healthcheck:
      <<: *healthcheck
      test: [CMD, draftwire, health, --address, "127.0.0.1:50051"]

  # docker compose --profile loadtest up --build loadtest
  # docker compose --profile loadtest cp loadtest:/reports/loadtest.html .
  loadtest:
    <<: *unprivileged
    profiles: [loadtest]
    build: .
    init: true
    command: [bench, --address, "gateway:50051", --ignore-eos, --report, /reports/loadtest.html]
    environment:
      DRAFTWIRE_CONCURRENCY: ${DRAFTWIRE_CONCURRENCY:-1,2,4}
      DRAFTWIRE_MAX_TOKENS: ${DRAFTWIRE_MAX_TOKENS:-64}
      # Passed through when set.
      DRAFTWIRE_API_KEY:
      DRAFTWIRE_NUM_PROMPTS:
      DRAFTWIRE_TEMPERATURE:
    volumes:
      # A volume, since the image's user could not write to a folder of the host's.
      - reports:/reports
    depends_on:
      gateway:
        condition: service_healthy
      draft:
        condition: service_healthy

  jaeger:
    <<: *unprivileged
    image: jaegertracing/jaeger:2.21.0
    ports:
      - 127.0.0.1:16686:16686

volumes:
  models:
  reports:
