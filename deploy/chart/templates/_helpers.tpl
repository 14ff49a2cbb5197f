{{- define "modelpool.name" -}}
{{- contains "modelpool" .Release.Name | ternary .Release.Name (print .Release.Name "-modelpool") | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "modelpool.selector" -}}
app.kubernetes.io/name: modelpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "modelpool.metadata" -}}
name: {{ include "modelpool.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "modelpool.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "modelpool.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "modelpool.scheme" -}}
{{- $secure := or .Values.tls.secretName (index .Values.settings "ssl-certfile") -}}
{{- range .Values.env }}{{ $secure = or $secure (eq .name "MODELPOOL_SSL_CERTFILE") }}{{ end -}}
{{- if $secure }}HTTPS{{ else }}HTTP{{ end -}}
{{- end }}
