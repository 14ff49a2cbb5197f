{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "modelpool.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "modelpool.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if eq (include "modelpool.scheme" .) "HTTPS" }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
      {{- if and .Values.keys.secretName .Values.keys.api }}
      authorization:
        credentials: { name: {{ quote .Values.keys.secretName }}, key: {{ quote .Values.keys.api }} }
      {{- end }}
{{- end }}
