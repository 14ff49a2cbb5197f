# Lets a KServe InferenceService name `runtime: modelpool`. Build the image with EXTRAS=grpc, and the engines that you need.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: modelpool
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v1, v2, grpc-v2]
  supportedModelFormats:
    - { name: onnx, autoSelect: false }
    - { name: sklearn, autoSelect: false }
    - { name: xgboost, autoSelect: false }
    - { name: lightgbm, autoSelect: false }
  containers:
    - name: kserve-container
      image: modelpool
      args: [serve, "{{.Name}}=/mnt/models", --port=8080, --grpc-port=8081]
      resources:
        requests: { cpu: "2", memory: 2Gi }
        limits: { cpu: "2", memory: 2Gi }
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities: { drop: [ALL] }
