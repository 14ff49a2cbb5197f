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
