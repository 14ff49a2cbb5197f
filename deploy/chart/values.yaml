image:
  repository: modelpool # build the Dockerfile, and push it to your own registry
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2 # unless autoscaling is on

# Any mix of these. With none, an image from `modelpool pack` serves its own models, and any other the demo.
models:
  sources: [] # such as hf://ORG/REPO
  volume: {} # such as {persistentVolumeClaim: {claimName: models}}; it is watched for new versions
  readOnly: true # pushes and fine-tuning write to the volume
  bucket: # watched like a volume; the image needs the storage extra
    url: "" # such as s3://bucket/models
    secretName: "" # its keys become the server's variables, such as AWS_ACCESS_KEY_ID
  objectStorage: # copied by rclone as each pod starts
    remote: "" # such as ":s3,env_auth:bucket/models"
    secretName: "" # its keys become rclone's variables, such as AWS_ACCESS_KEY_ID
    image: rclone/rclone:1.71

# Flags of `modelpool serve`, such as {memory-budget: 4GB, strict-readiness: true}.
settings: {}
shutdownGraceSeconds: 5
timeoutSeconds: 60
startupSeconds: 600 # for downloads, which come before the server listens

# An existing Secret, and the names of the keys in it. Leave a name empty to do without that key.
keys:
  secretName: ""
  api: api-key
  admin: admin-key

# An existing Secret of the type kubernetes.io/tls. The pods then serve HTTPS, and are probed over it.
tls:
  secretName: ""

env: [] # such as HF_TOKEN

# The server sizes itself from the limits. Whole CPUs avoid throttling.
resources:
  requests: { cpu: "2", memory: 2Gi }
  limits: { cpu: "2", memory: 2Gi }

service:
  type: ClusterIP
  port: 8000
  grpcPort: 0 # such as 8001, to serve gRPC too; the image needs the grpc extra
  sessionAffinity: None # ClientIP keeps each caller on one pod, which sessions need

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  cpuPercent: 60

disruptionBudget:
  enabled: true
  maxUnavailable: 1

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {} # how Prometheus checks the pods' certificate, if they have one

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

serviceAccountName: "" # an existing one, for a cloud's workload identity
podLabels: {} # such as azure.workload.identity/use
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
