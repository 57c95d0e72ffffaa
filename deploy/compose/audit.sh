#!/bin/sh
set -eu
cd /site/coordinator
splitaudit train --site site.toml --tag trained --activate
splitaudit audit --site site.toml --locations joint --estimator pooled --out report
