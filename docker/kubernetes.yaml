# A leader and a hot standby. Set the image and the config below, then:
#
#   kubectl create secret generic streamrank --from-file=ca.crt --from-file=sasl-password \
#       --from-literal=http-token=$(openssl rand -hex 24)
#   kubectl apply -f docker/kubernetes.yaml
#
# For the live page and the query API, add docker/kubernetes-queries.yaml.
# For the Prometheus Operator, add docker/kubernetes-monitoring.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamrank
data:
  streamrank.toml: |
    bootstrap_servers = "kafka:9093"
    topic = "comparisons"
    http_token_file = "/etc/streamrank/secrets/http-token"

    [kafka]
    security.protocol = "SASL_SSL"
    ssl.ca.location = "/etc/streamrank/secrets/ca.crt"
    sasl.mechanism = "SCRAM-SHA-512"
    sasl.username = "streamrank"
    sasl.password.file = "/etc/streamrank/secrets/sasl-password"
---
# Gives each pod a DNS name. Prometheus should scrape every pod, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: streamrank-pods
  labels: {app.kubernetes.io/name: streamrank}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: streamrank}
  ports:
    - {name: http, port: 9464}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamrank
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: streamrank}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: streamrank
spec:
  serviceName: streamrank-pods
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: streamrank}
  template:
    metadata:
      labels: {app.kubernetes.io/name: streamrank}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # for the final snapshot, checkpoint and checkpoint copy
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: streamrank}
      containers:
        - name: streamrank
          image: streamrank:0.1.0
          args: [run]
          env:
            - {name: STREAMRANK_CONFIG, value: /etc/streamrank/config/streamrank.toml}
          ports:
            - {name: http, containerPort: 9464}
          # Liveness is independent of readiness: a restart fixes neither an outage nor a backlog.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi} # reading pauses at 3/4 of this
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/streamrank}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/streamrank/config, readOnly: true}
            - {name: secrets, mountPath: /etc/streamrank/secrets, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: config
          configMap: {name: streamrank}
        - name: secrets
          secret: {secretName: streamrank, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi} # space for three checkpoints
