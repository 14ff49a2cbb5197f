apiVersion: v1
kind: Service
metadata:
  {{- include "modelpool.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector:
    {{- include "modelpool.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
    {{- with .Values.service.grpcPort }}
    - { name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: {{ $.Values.tls.secretName | empty | ternary "kubernetes.io/h2c" "https" }} }
    {{- end }}
