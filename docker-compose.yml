# A server, an edge and a coordinator that trains on digits and audits. See docs/operating.md.
x-role: &role
  image: splitaudit:local
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 10s
  timeout: 15s
  start_period: 180s
  retries: 3

services:
  provision:
    <<: *role
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [TORCH_INDEX_URL]
    command: [sh, /etc/splitaudit/provision.sh]
    network_mode: none
    volumes: ["coordinator:/site/coordinator", "server:/site/server", "edge-1:/site/edge-1"]

  server:
    <<: *role
    command: [splitaudit, server, --config, /site/server/node.toml]
    volumes: ["server:/site/server"]
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, --config, /site/server/node.toml]

  edge-1:
    <<: *role
    command: [splitaudit, edge, --config, /site/edge-1/node.toml]
    volumes: ["edge-1:/site/edge-1"]
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, --config, /site/edge-1/node.toml]

  coordinator:
    <<: *role
    command: [sh, /etc/splitaudit/audit.sh]
    volumes: ["coordinator:/site/coordinator"]
    depends_on:
      server: {condition: service_healthy}
      edge-1: {condition: service_healthy}

volumes:
  coordinator:
  server:
  edge-1:
