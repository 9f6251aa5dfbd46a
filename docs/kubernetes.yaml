# Two pods with one GPU each, behind one Service. deploy.md explains the probes and the drain.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: foveal
spec:
  replicas: 2
  # A new pod downloads and loads its model before it counts as progress.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate:
      # An old pod stops only once a new one is ready, so an update needs one spare GPU.
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app: foveal
  template:
    metadata:
      labels:
        app: foveal
    spec:
      # This must exceed the pause in preStop plus --shutdown-timeout.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: foveal
          image: registry.example/foveal:1  # Replace it with the image that you pushed.
          # These follow the image's `foveal serve --host 0.0.0.0`.
          args:
            - Qwen/Qwen3-VL-8B-Instruct
            - --device=cuda  # Without a GPU, the pod then fails, and does not serve on its CPU.
            - --shutdown-timeout=60
          env:
            - name: FOVEAL_API_KEY
              valueFrom:
                secretKeyRef:
                  name: foveal
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1
          # The model has 30 minutes to download and load.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Foveal refuses new requests from SIGTERM on, so it first serves until the Service has
            # stopped sending any.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: home
              mountPath: /home/foveal
            - name: tmp
              mountPath: /tmp
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: home  # It holds the model. With a persistent volume, a new pod need not download it.
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm  # NCCL uses it between the ranks of --tensor-parallel-size.
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
---
apiVersion: v1
kind: Service
metadata:
  name: foveal
spec:
  selector:
    app: foveal
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: foveal
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: foveal
