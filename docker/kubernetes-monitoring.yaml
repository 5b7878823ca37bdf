# For the Prometheus Operator: scrapes every pod of docker/kubernetes.yaml, ready or not.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: streamrank
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: streamrank}
  endpoints:
    - port: http
      # Without the service's token, a scrape omits the series that have a board label.
      authorization:
        credentials: {name: streamrank, key: http-token}
