# A single-machine deployment for evaluation. Every port is bound to loopback.
#
#   export STREAMRANK_HTTP_TOKEN=$(openssl rand -hex 24)
#   docker compose -f docker/compose.yaml up --build
#
# The live page is at localhost:9464, Grafana at :3000, Prometheus at :9090 and Kafka at :9092.
name: streamrank

x-streamrank: &streamrank
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    kafka:
      condition: service_healthy

x-input: &input
  STREAMRANK_BOOTSTRAP_SERVERS: kafka:19092
  STREAMRANK_TOPIC: comparisons

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://localhost:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LOG_RETENTION_HOURS: "24"
      # The default replication factor of these topics, 3, requires three brokers.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  streamrank:
    <<: *streamrank
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["state:/var/lib/streamrank"]
    stop_grace_period: 60s
    environment:
      <<: *input
      # A re-created container has a new host name. A fixed id avoids waiting for takeover_after.
      STREAMRANK_INSTANCE: compose
      # Without a token, only health checks and the metrics without a board label are served.
      STREAMRANK_HTTP_TOKEN: ${STREAMRANK_HTTP_TOKEN:-}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9464/readyz")
      interval: 10s
      start_period: 60s

  producer:
    <<: *streamrank
    entrypoint: [python, /demo/produce.py]
    volumes: ["./produce.py:/demo/produce.py:ro"]
    environment: *input

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../configs/alerts.yml:/etc/prometheus/alerts.yml:ro
    configs:
      - {source: http-token, target: /etc/prometheus/http-token}

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/streamrank.json
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/streamrank.yml:ro
      - ../configs/dashboard.json:/etc/grafana/dashboards/streamrank.json:ro

configs:
  http-token:
    content: ${STREAMRANK_HTTP_TOKEN:-unset} # needs Compose 2.23.1 or later

volumes:
  kafka:
  state:
