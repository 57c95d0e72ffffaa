# A server, an edge, a coordinator that trains on digits and audits, and the service with its page. The
# profile `fleet` is a second site, with three edges. See docs/operating.md.
x-role: &role
  image: splitaudit:local
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  args: [TORCH_INDEX_URL]

x-health: &health
  interval: 10s
  timeout: 15s
  start_period: 180s
  retries: 3

x-fleet: &fleet
  <<: *role
  # A tag of its own, since two services that build one tag race each other. The layers are shared.
  image: splitaudit:fleet
  profiles: [fleet]
  networks: [fleet]

x-fleet-node: &fleet-node
  <<: *fleet
  depends_on:
    fleet-provision: {condition: service_completed_successfully}

services:
  provision:
    <<: *role
    build: *build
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

  service:
    <<: *role
    command: [sh, /etc/splitaudit/service.sh]
    environment: [SPLITAUDIT_PORT]
    ports: ["127.0.0.1:${SPLITAUDIT_PORT:-8700}:8700"]
    volumes: ["coordinator:/site/coordinator"]
    restart: on-failure
    depends_on:
      server: {condition: service_healthy}
      edge-1: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8700/healthz')"]

  fleet-provision:
    <<: *role
    image: splitaudit:fleet
    profiles: [fleet]
    build: *build
    command: [sh, /etc/splitaudit/provision.sh, /etc/splitaudit/fleet.toml]
    network_mode: none
    volumes:
      - fleet-coordinator:/site/coordinator
      - fleet-server:/site/server
      - fleet-edge-1:/site/edge-1
      - fleet-edge-2:/site/edge-2
      - fleet-edge-3:/site/edge-3

  fleet-server:
    <<: *fleet-node
    command: [splitaudit, server, --config, /site/server/node.toml]
    volumes: ["fleet-server:/site/server"]
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, --config, /site/server/node.toml]

  fleet-edge-1:
    <<: *fleet-node
    command: [splitaudit, edge, --config, /site/edge-1/node.toml]
    volumes: ["fleet-edge-1:/site/edge-1"]
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, --config, /site/edge-1/node.toml]

  fleet-edge-2:
    <<: *fleet-node
    command: [splitaudit, edge, --config, /site/edge-2/node.toml]
    volumes: ["fleet-edge-2:/site/edge-2"]
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, --config, /site/edge-2/node.toml]

  fleet-edge-3:
    <<: *fleet-node
    command: [splitaudit, edge, --config, /site/edge-3/node.toml]
    volumes: ["fleet-edge-3:/site/edge-3"]
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, --config, /site/edge-3/node.toml]

  fleet:
    <<: *fleet
    command: [sh, /etc/splitaudit/audit.sh]
    volumes: ["fleet-coordinator:/site/coordinator"]
    depends_on:
      fleet-server: {condition: service_healthy}
      fleet-edge-1: {condition: service_healthy}
      fleet-edge-2: {condition: service_healthy}
      fleet-edge-3: {condition: service_healthy}

networks:
  fleet:

volumes:
  coordinator:
  server:
  edge-1:
  fleet-coordinator:
  fleet-server:
  fleet-edge-1:
  fleet-edge-2:
  fleet-edge-3:
