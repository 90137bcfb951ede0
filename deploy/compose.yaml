# A tracker with PostgreSQL, Prometheus and Grafana. docs/fleet.md has the steps.
services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tunefarm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tunefarm]
      interval: 5s

  tracker:
    build:
      context: ..
      dockerfile: deploy/docker/tracker.Dockerfile
    command:
      - tracker
      - --listen=0.0.0.0:7470
      - --advertise=${TRACKER_HOST:?set it in deploy/.env, to the name by which agents reach this host}:7470
      - --http=0.0.0.0:7471
      - --tls
      - --log-format=json
    init: true
    restart: unless-stopped
    shm_size: 512m # For Ray.
    stop_grace_period: 30s
    environment:
      TUNEFARM_DB: postgresql://tunefarm@postgres/tunefarm
      PGPASSWORD: ${POSTGRES_PASSWORD}
    ports:
      - "7470:7470"
    volumes:
      - state:/state
    depends_on:
      postgres:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/tunefarm.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/tunefarm.yaml:ro
      - ./grafana/tunefarm.json:/var/lib/grafana/dashboards/tunefarm.json:ro

volumes:
  database:
  metrics:
  state:
