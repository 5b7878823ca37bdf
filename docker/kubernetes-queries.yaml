# The service `streamrank`, for the live page and the query API. Only the leader serves those,
# and a standby is ready too, so a proxy must select the leader's pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamrank-queries
data:
  haproxy.cfg: |
    global
      maxconn 1000
    resolvers cluster
      parse-resolv-conf
      hold valid 2s
    listen queries
      mode http
      bind :9464
      timeout connect 2s
      timeout client 1m
      timeout server 1m
      option httpchk
      http-check send meth GET uri /leaderz ver HTTP/1.1 hdr Host streamrank
      default-server check inter 1s rise 1 fall 2 resolvers cluster init-addr none
      server-template pod 4 "streamrank-pods.${NAMESPACE}.svc.cluster.local:9464"
---
apiVersion: v1
kind: Service
metadata:
  name: streamrank
spec:
  selector: {app.kubernetes.io/name: streamrank-queries}
  ports:
    - {name: http, port: 9464}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamrank-queries
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: streamrank-queries}
  template:
    metadata:
      labels: {app.kubernetes.io/name: streamrank-queries}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:3.2-alpine
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 9464}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: streamrank-queries}
