{{- if .Values.coordinator.enabled }}
{{- $own := .Values.coordinator }}
{{- $name := printf "%s-coordinator" .Release.Name }}
{{- $selector := include "splitaudit.selector" (dict "root" . "role" "coordinator") }}
{{- $exposed := or $own.tlsSecret $own.behindProxy }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- include "splitaudit.pod" . | nindent 6 }}
      initContainers:
        - name: prepare
          {{- include "splitaudit.container" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              [ -e /site/filled ] || echo "Waiting for install.sh to copy the coordinator's folder."
              until [ -e /site/filled ]; do sleep 1; done
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: site, mountPath: /site}
      containers:
        - name: coordinator
          {{- include "splitaudit.container" . | nindent 10 }}
          command: [splitaudit, coordinator, --site, /site]
          args:
            - --listen={{ if $exposed }}0.0.0.0{{ else }}127.0.0.1{{ end }}:8700
            {{- if $own.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- else if $own.behindProxy }}
            - --behind-proxy
            {{- end }}
            {{- range $own.options }}
            - {{ . | quote }}
            {{- end }}
          ports: [{name: http, containerPort: 8700}]
          resources: {{ toJson $own.resources }}
          {{- range $probe, $tries := dict "startupProbe" 60 "readinessProbe" 3 "livenessProbe" 12 }}
          {{ $probe }}:
            {{- if $exposed }}
            httpGet: {path: /healthz, port: http, scheme: {{ if $own.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}}
            {{- else }}
            exec: {command: [python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8700/healthz')"]}
            {{- end }}
            timeoutSeconds: 10
            failureThreshold: {{ $tries }}
          {{- end }}
          volumeMounts:
            - {name: site, mountPath: /site}
            - {name: tmp, mountPath: /tmp}
            {{- if $own.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $own.secret }}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $own.tlsSecret }}
        - {name: tls, secret: {secretName: {{ . }}, defaultMode: 0440}}
        {{- end }}
        {{- with $own.secret }}
        - {name: secrets, secret: {secretName: {{ . }}, defaultMode: 0440}}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: site}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources: {requests: {storage: {{ $own.storage }}}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports: [{name: http, port: 8700}]
{{- end }}
