# docker compose up                         the server alone
# docker compose --profile monitoring up    with Prometheus on port 9090 and Grafana on port 3000
# EXTRAS=grpc GRPC_PORT=8001 docker compose up --build    with gRPC
name: modelpool

services:
  modelpool:
    build: { context: .., args: { EXTRAS: "${EXTRAS:-}" } }
    image: modelpool
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    environment:
      MODELPOOL_GRPC_PORT: ${GRPC_PORT:-}
    volumes:
      - ${MODELS:-../service/demo}:/models:ro
      - cache:/cache
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 70s # --shutdown-grace and --timeout, with time to spare
    restart: unless-stopped

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/modelpool.json
    volumes:
      - ./grafana:/etc/grafana/provisioning:ro

volumes:
  cache:
