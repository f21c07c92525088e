# gpumemd, Prometheus and Grafana for one node. They share the host's network and listen on loopback only.
name: gpumemd

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  gpumemd:
    <<: *confined
    build: ../..
    network_mode: host
    pid: host  # NVML lists only the processes of the reader's PID namespace.
    read_only: true
    depends_on: [socket-directory]
    environment:
      GPUMEMD_LISTEN: 127.0.0.1:9478
      GPUMEMD_SOCKET: /run/gpumemd/gpumemd.sock
      GPUMEMD_CGROUP_ROOT: /host/cgroup
    volumes:
      - /run/gpumemd:/run/gpumemd
      - /etc/passwd:/etc/passwd:ro  # For users' names.
      - /sys/fs/cgroup:/host/cgroup:ro  # For jobs' host memory, limits and OOM kills.
      - state:/var/lib/gpumemd
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

  # Docker makes /run/gpumemd root's, anew after each boot. This lets the daemon's group write there,
  # and stays, because Docker restarts only running containers at boot.
  socket-directory:
    <<: *confined
    build: ../..
    network_mode: none
    read_only: true
    init: true
    user: "0:60978"
    entrypoint: [sh, -c, "install -d -g 60978 -m 775 /run/gpumemd && exec sleep infinity"]
    healthcheck: {disable: true}
    volumes:
      - /run/gpumemd:/run/gpumemd

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/deploy/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ../prometheus:/deploy/prometheus:ro
      - ../chart/rules:/deploy/chart/rules:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      # Local users may look. There is no admin, whose default password each of them would know.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/node.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/gpumemd.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/gpumemd.yaml:ro
      - ../chart/dashboards:/etc/grafana/dashboards:ro

volumes:
  state:
  prometheus:
