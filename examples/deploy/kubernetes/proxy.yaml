# Clients call this Service, at http://kvconn.kvconn:8000/v1.
apiVersion: v1
kind: Service
metadata:
  name: kvconn
spec:
  selector:
    app: kvconn-proxy
  ports:
    - name: http
      port: 8000
---
# Prometheus finds each proxy through this one. A proxy with no healthy decoder is not ready, and
# that is just when its metrics are needed.
apiVersion: v1
kind: Service
metadata:
  name: kvconn-proxies
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: kvconn-proxy
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvconn-proxy
spec:
  replicas: 2
  progressDeadlineSeconds: 2400 # The first proxies are not ready until a decoder is.
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app: kvconn-proxy
  template:
    metadata:
      labels:
        app: kvconn-proxy
    spec:
      terminationGracePeriodSeconds: 330 # Longer than --shutdown-delay plus --shutdown-timeout.
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: kvconn-proxy
      containers:
        - name: proxy
          image: kvconn
          command: [kvconn, proxy]
          args:
            - --host=0.0.0.0 # In an IPv6 cluster, write "--host=::".
            - --port=8000
            # The last dot keeps the resolver from trying its search domains.
            - --prefill-dns=kvconn-prefillers.$(POD_NAMESPACE).svc.cluster.local.:8100
            - --decode-dns=kvconn-decoders.$(POD_NAMESPACE).svc.cluster.local.:8200
            - --hand-off=auto
            - --max-requests=600 # docs/operations.md says how to choose this.
            # Nodes still send new connections to a pod for a moment after its SIGTERM.
            - --shutdown-delay=10
            - --shutdown-timeout=300
          env:
            - name: NVIDIA_VISIBLE_DEVICES # CUDA's images ask for all of the node's GPUs.
              value: void
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: KVCONN_SECRET
              valueFrom:
                secretKeyRef:
                  name: kvconn
                  key: secret
            - name: KVCONN_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: kvconn
                  key: admin-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "1" # The proxy uses one core.
              memory: 1Gi
            limits:
              memory: 5Gi # Bodies can take about three times --max-total-body, which is 1 GiB.
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # Not /health, since a restart does not help a proxy that has no decoder.
            httpGet:
              path: /metrics
              port: http
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvconn-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: kvconn-proxy
