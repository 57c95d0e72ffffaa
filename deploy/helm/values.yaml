# install.sh makes the Secrets, sets the numbers of pods, and fills new volumes. See docs/kubernetes.md.
image:
  name: splitaudit:local
  pullPolicy: IfNotPresent
  pullSecrets: []

server:
  replicas: 1  # with the primary, as in the site's inventory
  storage: 20Gi
  storageClass: ""
  gpus: 0  # for each pod. The image needs a CUDA build of torch
  runtimeClass: ""  # k3s calls NVIDIA's `nvidia`
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 250m, memory: 1Gi}

# The service, with its API and pages. Its volume holds the coordinator's folder, with the CA's key.
# With neither tlsSecret nor behindProxy, only `kubectl port-forward` reaches it.
coordinator:
  enabled: false
  tlsSecret: ""  # of the type kubernetes.io/tls
  behindProxy: false  # an Ingress provides TLS
  options: []  # of `splitaudit coordinator`, such as --erase-every=600
  secret: ""  # its keys become files in /secrets, for options such as --oidc-secret-file
  storage: 2Gi
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# For edges and a coordinator outside the cluster: a Service for each server, at firstPort, firstPort + 1, ...
expose:
  type: ""  # LoadBalancer or NodePort
  firstPort: 30700

# Edges called edge-1, edge-2, ... in the cluster, for trying it out.
edge:
  replicas: 0
  storage: 2Gi
  storageClass: ""
  gpus: 0
  resources:
    requests: {cpu: 100m, memory: 768Mi}

# `helm test` audits the live version. It needs the coordinator's key in a Secret.
test:
  enabled: false
  train: false  # first train a model, and make it the live one
