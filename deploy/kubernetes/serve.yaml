# The HTTP API. docs/deployment.md says what to change, and how to make the two Secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cinderbox
spec:
  # One server uses a store at a time, and a sandbox is known only to its own server.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: cinderbox}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cinderbox}
    spec:
      # Under a new name on another node, the server would take its earlier sandboxes for another host's.
      hostname: cinderbox
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would open the whole store to the group.
        fsGroupChangePolicy: OnRootMismatch
        # The group that owns /dev/kvm on the nodes.
        supplementalGroups: [108]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Puts the release's kernel and default image into the store.
        - name: setup
          image: registry.example.com/cinderbox:0.1.0
          args: [setup]
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/cinderbox}
      containers:
        - name: serve
          image: registry.example.com/cinderbox:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:8070
            - --tls-cert=/etc/cinderbox/tls/tls.crt
            - --tls-key=/etc/cinderbox/tls/tls.key
            - --policy=/etc/cinderbox/policy/policy.toml
            - --pool=base=2
            # The default is the node's memory. Stay below the limit: past it, all sandboxes are killed together.
            - --max-memory=8G
            - --max-sandboxes=16
          env:
            - name: CINDERBOX_API_KEY
              valueFrom:
                secretKeyRef: {name: cinderbox-api-key, key: key}
          ports:
            - {name: https, containerPort: 8070}
          # The first start builds a template.
          startupProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          # Patient, because a restart ends every running sandbox.
          livenessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          resources:
            requests: {cpu: "4", memory: 10Gi}
            limits: {memory: 10Gi, devices.kubevirt.io/kvm: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/cinderbox}
            - {name: tls, mountPath: /etc/cinderbox/tls, readOnly: true}
            - {name: policy, mountPath: /etc/cinderbox/policy, readOnly: true}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: cinderbox-store}
        - name: tls
          secret: {secretName: cinderbox-tls, defaultMode: 0440}
        - name: policy
          configMap: {name: cinderbox-policy}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cinderbox-policy
data:
  # The most that any sandbox may have. The server reads it when it starts. A secret's value goes in `env` above.
  policy.toml: |
    # allow = ["pypi.org", "files.pythonhosted.org"]
    memory = "512M"
---
apiVersion: v1
kind: Service
metadata:
  name: cinderbox
spec:
  selector: {app.kubernetes.io/name: cinderbox}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cinderbox-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
