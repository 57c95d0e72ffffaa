#!/usr/bin/env bash
# install.sh SITE [HELM OPTION...] installs or upgrades the servers of a site that `splitaudit init` wrote.
# With TRIAL=1 its edges run in the cluster too, and `helm test` gets the coordinator's key.
# With SERVICE=1, or TRIAL=1, the coordinator's folder moves into the cluster, where the service runs on it.
set -euo pipefail
site=${1:?usage: install.sh SITE [HELM OPTION...]}
shift
release=${RELEASE:-splitaudit}
[[ -e $site/server/node.toml ]] || { echo "error: $site has no server/node.toml. Run: splitaudit init" >&2; exit 2; }

# The folders of a role's nodes, in the order of their pods.
nodes_of() {
  local number=1
  if [[ $1 == server ]]; then echo server; number=2; fi
  while grep -qsx "role = \"$1\"" "$site/$1-$number/node.toml"; do echo "$1-$((number++))"; done
}

put_secret() {
  kubectl create secret generic "$@" --dry-run=client --output yaml | kubectl apply --server-side --filename -
}

# A volume that was filled before holds the node's history, and is left alone.
fill() {
  local pod=$1 folder=$site/$2 state=
  shift 2
  for _ in {1..600}; do
    state=$(kubectl get pod "$pod" --ignore-not-found --output 'jsonpath={.status.initContainerStatuses[0].state}')
    [[ $state == *terminated* ]] && return
    [[ $state == *running* ]] && tar -C "$folder" "$@" -c . |
      kubectl exec --stdin "$pod" --container prepare -- sh -ec \
        'if [ -e /site/filled ]; then cat >/dev/null; else tar -x -m --strip-components 1 -C /site; touch /site/filled; fi' &&
      return
    sleep 1
  done
  echo "error: $pod did not start. See: kubectl describe pod $pod" >&2
  exit 3
}

# Other keys would not match the certificates on the volumes.
installed=$(kubectl get secret "$release-server-keys" --ignore-not-found --output 'jsonpath={.data.0}')
if [[ $installed && $installed != "$(base64 --wrap 0 "$site/server/key.pem")" ]]; then
  echo "error: the release $release holds another site. Set RELEASE, or uninstall it as docs/kubernetes.md says." >&2
  exit 2
fi

roles=(server)
options=()
service=${SERVICE:-${TRIAL:-}}
if [[ $service ]] || kubectl get statefulset "$release-coordinator" >/dev/null 2>&1; then
  service=1
  options+=(--set coordinator.enabled=true)
fi
if [[ ${TRIAL:-} ]]; then
  roles+=(edge)
  options+=(--set test.enabled=true --set test.train=true)
  put_secret "$release-coordinator" --from-file="$site/"{site.toml,ca.pem,cert.pem,key.pem}
fi
for role in "${roles[@]}"; do
  mapfile -t nodes < <(nodes_of "$role")
  keys=()
  for number in "${!nodes[@]}"; do keys+=("--from-file=$number=$site/${nodes[number]}/key.pem"); done
  put_secret "$release-$role-keys" "${keys[@]}"
  options+=(--set "$role.replicas=${#nodes[@]}")
done
helm upgrade --install "$release" "$(dirname "$0")" "${options[@]}" "$@"
for role in "${roles[@]}"; do
  mapfile -t nodes < <(nodes_of "$role")
  for number in "${!nodes[@]}"; do fill "$release-$role-$number" "${nodes[number]}" --exclude ./key.pem; done
done
if [[ $service ]]; then
  others=()
  for config in "$site"/*/node.toml; do others+=(--exclude "./$(basename "$(dirname "$config")")"); done
  fill "$release-coordinator-0" . "${others[@]}"
  roles+=(coordinator)
fi
for role in "${roles[@]}"; do kubectl rollout status "statefulset/$release-$role" --timeout 20m; done
if [[ $service ]]; then
  echo "For the page, run this and open http://127.0.0.1:8700/: kubectl port-forward $release-coordinator-0 8700"
  echo "Its token: kubectl exec $release-coordinator-0 --container coordinator -- cat /site/_service/token"
fi
