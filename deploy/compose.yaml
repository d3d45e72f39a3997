# Three replicas, Prometheus and Grafana on one machine.
#
# Actors on this file's network connect to advantaged:50051, a name for all the replicas. Actors on
# the host pass the list of loopback ports that `docker compose ps advantaged` shows.
name: advantaged

services:
  advantaged:
    build: ..
    image: localhost/advantaged
    pull_policy: build
    deploy:
      replicas: 3
      resources:
        limits:
          memory: 2g
    ports:
      - 127.0.0.1::50051 # A free port of the host for each replica.
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 10s
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    depends_on: [prometheus]
    ports:
      - 127.0.0.1:3000:3000
    environment:
      # Anyone who reaches the port may look, and there is no admin with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/advantaged.json
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/dashboards/advantaged.json:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/advantaged.yaml:ro
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/advantaged.yaml:ro
    restart: unless-stopped
