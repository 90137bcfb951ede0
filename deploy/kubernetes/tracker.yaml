apiVersion: v1
kind: Namespace
metadata:
  name: tunefarm
---
apiVersion: v1
kind: Service
metadata:
  name: tracker
spec:
  selector: {app: tunefarm-tracker}
  ports:
    - {name: grpc, port: 7470}
    - {name: metrics, port: 7471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tracker
spec:
  serviceName: tracker
  replicas: 1 # A store has one tracker.
  selector:
    matchLabels: {app: tunefarm-tracker}
  template:
    metadata:
      labels: {app: tunefarm-tracker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: tracker
          image: tunefarm-tracker
          args:
            - tracker
            - --listen=0.0.0.0:7470
            - --advertise=tracker.tunefarm.svc:7470
            - --http=0.0.0.0:7471
            - --tls
            - --log-format=json
          envFrom:
            - secretRef: {name: database, optional: true} # TUNEFARM_DB and PGPASSWORD. Without it, SQLite.
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: metrics, containerPort: 7471}
          startupProbe: # A migration may take minutes.
            httpGet: {path: /healthz, port: metrics, scheme: HTTPS}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe: # Not /healthz: a tracker waits for its store, and a restart would not bring that back.
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory # For Ray.
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
