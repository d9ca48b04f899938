# The gateway over emulated engines, with Prometheus and Grafana. See docs/how-to/deploy.md.
name: tailwise

x-tailwise: &tailwise
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  gateway:
    <<: *tailwise
    depends_on: [engines]
    environment:
      TAILWISE_ADMIN_TOKEN: ${TAILWISE_ADMIN_TOKEN:?set it to a long random string}
    ports: ["127.0.0.1:8099:8099", "127.0.0.1:8098:8098"]
    volumes:
      # A folder, as a mounted file would not follow an editor's rename.
      - ./gateway:/etc/tailwise:ro
      - journal:/var/lib/tailwise
    tmpfs: [/tmp]
    # limits.drain_timeout, and time to flush the journal.
    stop_grace_period: 5m15s

  engines:
    <<: *tailwise
    command:
      - emulate
      - --listen=0.0.0.0:8100
      - --profile=vllm-4090
      - --profile=llamacpp-4090
      - --profile=ollama-l40s

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    # No port: it has no password, and holds what the admin token guards.
    secrets: [admin-token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus:/etc/prometheus/rules:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to the password for Grafana's admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/tailwise.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/tailwise.yml:ro
      - ../grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  admin-token:
    environment: TAILWISE_ADMIN_TOKEN

volumes:
  journal:
  prometheus:
  grafana:
