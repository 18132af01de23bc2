# The name of a headless Service has the address of each ready pod. The proxy looks it up.
apiVersion: v1
kind: Service
metadata:
  name: kvconn-decoders
spec:
  clusterIP: None
  ipFamilyPolicy: SingleStack # With two addresses, a pod would pass for two engines.
  selector:
    app: kvconn-decoder
  ports:
    - name: http
      port: 8200
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvconn-decoder
spec:
  replicas: 2
  # The cluster's DNS may cache an answer for 30 s, so the proxies need this long to find a new pod.
  minReadySeconds: 45
  progressDeadlineSeconds: 2400 # Longer than the startup probe allows.
  strategy:
    rollingUpdate: # This needs a spare GPU. Without one, swap the two numbers.
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app: kvconn-decoder
  template:
    metadata:
      labels:
        app: kvconn-decoder
    spec:
      terminationGracePeriodSeconds: 330 # Longer than --shutdown-timeout.
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would otherwise set VLLM_PORT.
      containers:
        - name: vllm
          image: kvconn
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B # Both roles must have the same model.
            - --host=$(POD_IP)
            - --port=8200
            - --shutdown-timeout=300
            # Engines connect to each other directly, so `host` is the pod's own address.
            - >-
              --kv-transfer-config={"kv_connector": "kvconn", "kv_role": "kv_consumer",
              "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"host": "$(POD_IP)"}}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: KVCONN_SECRET
              valueFrom:
                secretKeyRef:
                  name: kvconn
                  key: secret
          ports:
            - name: http
              containerPort: 8200
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              nvidia.com/gpu: 1
          startupProbe: # 30 minutes, to download and load the model.
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /health is late during a burst, and a busy engine must stay in the Service. The proxy
          # checks the engine's health itself.
          readinessProbe:
            tcpSocket:
              port: http
            periodSeconds: 5
          livenessProbe: # 5 minutes. vLLM exits by itself if its model's process dies.
            httpGet:
              path: /version
              port: http
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm # vLLM's processes talk through shared memory.
          emptyDir:
            medium: Memory
            sizeLimit: 4Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvconn-decoder
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: kvconn-decoder
