apiVersion: apps/v1
kind: Deployment
metadata:
  name: sightserve
spec:
  progressDeadlineSeconds: 4200
  template:
    spec:
      enableServiceLinks: false # their variables would start with SIGHTSERVE_, as settings do
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # 5 before SIGTERM, and 32 at most after it
      nodeSelector: {kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: sightserve:cpu
          args: [serve, smolvlm]
          env:
            - name: SIGHTSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: sightserve, key: api-key}
            - {name: SIGHTSERVE_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # The CPU limit sets the number of threads.
            requests: {cpu: "2", memory: 6Gi}
            limits: {cpu: "2", memory: 6Gi}
          # The port opens only once the model is loaded, and a first start downloads and checks it.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # /health is 503 while the server restarts its own engine, so it gets ten minutes for that.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            # SIGTERM closes the port at once, and the Service takes a moment to stop sending.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: sightserve
spec:
  ports:
    - {name: http, port: 8000, targetPort: http}
