# export SIGHTSERVE_API_KEY=...
# docker compose -f deploy/compose.yaml --profile cpu up    or gpu; add --profile monitoring for Grafana
name: sightserve

x-server: &server
  platform: linux/amd64
  environment:
    SIGHTSERVE_API_KEY: ${SIGHTSERVE_API_KEY:?set it to the key that requests must carry}
    HF_TOKEN:
  ports: ["${PUBLISH_AT:-127.0.0.1:8000}:8000"]
  networks:
    default:
      aliases: [sightserve]
  volumes: [models:/models, data:/data]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 40s # open requests get 30

services:
  cpu:
    <<: *server
    profiles: [cpu]
    image: sightserve:cpu
    pull_policy: build # never a stranger's image of that name
    build: {context: .., target: cpu}
    command: [serve, "${SIGHTSERVE_MODEL:-smolvlm}"]

  gpu:
    <<: *server
    profiles: [gpu]
    image: sightserve:cuda
    pull_policy: build
    build: {context: .., target: cuda}
    # With the device named, a GPU that is missing is an error, not a slow server.
    command: [serve, "${SIGHTSERVE_MODEL:-phi-3.5-vision}", --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    secrets: [api_key]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Whoever reaches the port may look, and there is no account whose password could be guessed.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/sightserve.json
      # Nothing leaves the machine.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    restart: unless-stopped

secrets:
  api_key: {environment: SIGHTSERVE_API_KEY}

volumes:
  models:
  data:
  metrics:
