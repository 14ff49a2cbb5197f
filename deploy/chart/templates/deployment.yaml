{{- $models := .Values.models }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "modelpool.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels:
      {{- include "modelpool.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $own := include "modelpool.selector" . | fromYaml }}
        {{- range $name, $value := merge $own .Values.podLabels }}
        {{ quote $name }}: {{ quote $value }}
        {{- end }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      serviceAccountName: {{ .Values.serviceAccountName | default "default" | quote }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownGraceSeconds .Values.timeoutSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- if $models.objectStorage.remote }}
      initContainers:
        - name: fetch-models
          image: {{ quote $models.objectStorage.image }}
          args: [copy, --config=, {{ quote $models.objectStorage.remote }}, /fetched]
          {{- with $models.objectStorage.secretName }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          resources: {{ toJson .Values.resources }}
          {{- include "modelpool.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: fetched, mountPath: /fetched }
      {{- end }}
      containers:
        - name: modelpool
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --shutdown-grace={{ int .Values.shutdownGraceSeconds }}
            - --timeout={{ int .Values.timeoutSeconds }}
            {{- if .Values.service.grpcPort }}
            - --grpc-port=8001
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --ssl-certfile=/tls/tls.crt
            - --ssl-keyfile=/tls/tls.key
            {{- end }}
            {{- range $flag, $value := .Values.settings }}
            {{- if kindIs "bool" $value }}
            - --{{ if not $value }}no-{{ end }}{{ $flag }}
            {{- else }}
            - {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
            {{- end }}
            {{- end }}
            {{- range $models.sources }}
            - {{ quote . }}
            {{- end }}
            {{- with $models.bucket.url }}
            - {{ quote . }}
            {{- end }}
            {{- if $models.volume }}
            - /models
            {{- end }}
            {{- if $models.objectStorage.remote }}
            - /fetched
            {{- end }}
          {{- with $models.bucket.secretName }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          env:
            {{- if .Values.keys.secretName }}
            {{- range $variable, $key := dict "API" .Values.keys.api "ADMIN" .Values.keys.admin }}
            {{- if $key }}
            - name: MODELPOOL_{{ $variable }}_KEY
              valueFrom:
                secretKeyRef: { name: {{ quote $.Values.keys.secretName }}, key: {{ quote $key }} }
            {{- end }}
            {{- end }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
            {{- if .Values.service.grpcPort }}
            - { name: grpc, containerPort: 8001 }
            {{- end }}
          startupProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ include "modelpool.scheme" . }} }
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          livenessProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ include "modelpool.scheme" . }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ include "modelpool.scheme" . }} }
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          {{- include "modelpool.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
            {{- if .Values.tls.secretName }}
            - { name: tls, mountPath: /tls, readOnly: true }
            {{- end }}
            {{- if $models.volume }}
            - { name: models, mountPath: /models, readOnly: {{ $models.readOnly }} }
            {{- end }}
            {{- if $models.objectStorage.remote }}
            - { name: fetched, mountPath: /fetched, readOnly: true }
            {{- end }}
      volumes:
        - { name: cache, emptyDir: {} }
        {{- with .Values.tls.secretName }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with $models.volume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- if $models.objectStorage.remote }}
        - { name: fetched, emptyDir: {} }
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "modelpool.selector" . | nindent 14 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
