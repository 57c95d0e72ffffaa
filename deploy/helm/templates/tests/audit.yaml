{{- if .Values.test.enabled }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-audit
  labels: {{- include "splitaudit.selector" (dict "root" . "role" "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "splitaudit.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: audit
      {{- include "splitaudit.container" . | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          mkdir /tmp/site && cp /secret/* /tmp/site && cd /tmp/site
          splitaudit status --site . --wait 120
          {{- if .Values.test.train }}
          splitaudit train --site . --epochs 4 --activate
          {{- end }}
          splitaudit audit --site . --locations joint --estimator pooled --out report
          splitaudit check report/record.json --trust ca.pem
      resources:
        requests: {cpu: 100m, memory: 512Mi}
      volumeMounts:
        - {name: secret, mountPath: /secret, readOnly: true}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: secret, secret: {secretName: {{ .Release.Name }}-coordinator, defaultMode: 0440}}
    - {name: tmp, emptyDir: {}}
{{- end }}
