{{- range $role := list "server" "edge" }}
{{- $node := get $.Values $role }}
{{- $name := printf "%s-%s" $.Release.Name $role }}
{{- $selector := include "splitaudit.selector" (dict "root" $ "role" $role) }}
{{- if $node.replicas }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $node.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- include "splitaudit.pod" $ | nindent 6 }}
      {{- with $node.runtimeClass }}
      runtimeClassName: {{ . }}
      {{- end }}
      nodeSelector: {{ toJson (default dict $node.nodeSelector) }}
      tolerations: {{ toJson (default list $node.tolerations) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      initContainers:
        # The pods of a set share their Secret, so this hands the node its own key alone.
        - name: prepare
          {{- include "splitaudit.container" $ | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              install -m 600 "/secret/${HOSTNAME##*-}" /key/key.pem
              [ -e /site/filled ] || echo "Waiting for install.sh to copy the node's folder."
              until [ -e /site/filled ]; do sleep 1; done
              # A key that the node has made itself, for `identity replace`, is on the volume.
              [ -e /site/key.pem ] || ln -sfn /key/key.pem /site/key.pem
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: site, mountPath: /site}
            - {name: key, mountPath: /key}
            - {name: secret, mountPath: /secret, readOnly: true}
      containers:
        - name: {{ $role }}
          {{- include "splitaudit.container" $ | nindent 10 }}
          command: [splitaudit, {{ $role }}, --config, /site/node.toml{{ if $node.gpus }}, --device, cuda{{ end }}]
          {{- if eq $role "server" }}
          ports: [{name: grpc, containerPort: 7000}]
          {{- end }}
          {{- $resources := deepCopy $node.resources }}
          {{- if $node.gpus }}
          {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $node.gpus)) }}
          {{- end }}
          resources: {{ toJson $resources }}
          # Commands, since the kubelet's own gRPC probe has no client certificate.
          startupProbe:
            exec: {command: [splitaudit, health, --config, /site/node.toml]}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 360
          livenessProbe:
            exec: {command: [splitaudit, health, --config, /site/node.toml]}
            periodSeconds: 60
            timeoutSeconds: 30
          readinessProbe:
            exec: {command: [splitaudit, health, --config, /site/node.toml, --ready]}
            periodSeconds: 15
            timeoutSeconds: 30
            failureThreshold: 2
          volumeMounts:
            - {name: site, mountPath: /site}
            - {name: key, mountPath: /key, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: secret, secret: {secretName: {{ $name }}-keys, defaultMode: 0440}}
        - {name: key, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: site}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $node.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources: {requests: {storage: {{ $node.storage }}}}
{{- end }}
{{- end }}
