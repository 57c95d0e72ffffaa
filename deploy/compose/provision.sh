#!/bin/sh
# Makes the site once, and gives each volume its own part of it. site.toml comes last, as the mark of a whole site.
set -eu
[ -e /site/coordinator/site.toml ] && exit 0
made=$(mktemp -d)
splitaudit init "$made" --inventory /etc/splitaudit/inventory.toml >/dev/null
for node in server edge-1; do
  cp -R "$made/$node/." "/site/$node/"
done
cp "$made"/*.pem /site/coordinator/
cp "$made/site.toml" /site/coordinator/
rm -r "$made"
