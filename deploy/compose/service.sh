#!/bin/sh
# Compose publishes the port on the host's loopback alone, so the token crosses no network.
set -eu
echo "Open http://127.0.0.1:${SPLITAUDIT_PORT:-8700}/ and sign in with the output of:"
echo "  docker compose exec service cat /site/coordinator/_service/token"
exec splitaudit coordinator --site /site/coordinator --listen 0.0.0.0:8700 --behind-proxy "$@" >/dev/null
