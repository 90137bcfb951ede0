# One agent on each node that has the label tunefarm/agent=true.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: tunefarm-agent}
  template:
    metadata:
      labels: {app: tunefarm-agent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {tunefarm/agent: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext: {runAsNonRoot: true}
      containers:
        - name: agent
          image: tunefarm-agent
          args:
            - agent
            - --device=cuda
            - --name=$(NODE)
            - --http=0.0.0.0:7472
            - --insecure
            - --log-format=json
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          envFrom:
            - secretRef: {name: agent} # TUNEFARM_TRACKER and TUNEFARM_TOKEN.
          ports:
            - {name: metrics, containerPort: 7472}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {nvidia.com/gpu: 1} # The agent registers as many as it is given.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
