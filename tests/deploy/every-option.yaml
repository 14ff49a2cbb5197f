image: { repository: registry.example.com/modelpool, tag: "1", pullSecrets: [pull] }
models:
  sources: ["hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"]
  volume: { persistentVolumeClaim: { claimName: models } }
  bucket: { url: "s3://bucket/watched", secretName: bucket }
  objectStorage: { remote: ":s3,env_auth:bucket/models", secretName: storage }
settings: { memory-budget: 4000000000, max-body: 8MiB, strict-readiness: true, access-log: false, trace-sample: 0.01 }
keys: { secretName: keys }
env: [{ name: HF_TOKEN, valueFrom: { secretKeyRef: { name: hub, key: token } } }]
service: { type: LoadBalancer, port: 80, grpcPort: 8001 }
autoscaling: { enabled: true }
serviceMonitor: { enabled: true, labels: { release: prometheus } }
ingress: { enabled: true, className: haproxy, host: models.example.com, tlsSecretName: tls, annotations: { a: b } }
serviceAccountName: reader
podLabels: { azure.workload.identity/use: "true", app.kubernetes.io/name: other }
podAnnotations: { a: b }
nodeSelector: { pool: inference }
tolerations: [{ key: inference, operator: Exists }]
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - { weight: 1, preference: { matchExpressions: [{ key: fast, operator: Exists }] } }
