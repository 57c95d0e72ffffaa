{{- $name := printf "%s-server" .Release.Name }}
{{- $selector := include "splitaudit.selector" (dict "root" . "role" "server") }}
# Edges choose their server and check its name, so each pod has an address of its own. The coordinator must
# reach one that is not ready, too.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $selector | nindent 4 }}
  ports: [{name: grpc, port: 7000}]
{{- range $number := until (int .Values.server.replicas) }}
{{- $port := add $.Values.expose.firstPort $number }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $number }}
  labels: {{- $selector | nindent 4 }}
spec:
  type: {{ $.Values.expose.type | default "ClusterIP" }}
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $name }}-{{ $number }}
  ports:
    - name: grpc
      port: {{ $port }}
      targetPort: grpc
      {{- if eq $.Values.expose.type "NodePort" }}
      nodePort: {{ $port }}
      {{- end }}
{{- end }}
{{- if gt (int .Values.server.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
