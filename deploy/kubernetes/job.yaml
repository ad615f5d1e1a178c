# One command in a sandbox from a pushed snapshot. docs/deployment.md says what to change.
apiVersion: batch/v1
kind: Job
metadata:
  name: sandbox
spec:
  backoffLimit: 2
  podFailurePolicy:
    rules:
      # A failed pull is tried again. A failed command is an answer.
      - action: FailJob
        onExitCodes: {containerName: sandbox, operator: NotIn, values: [0]}
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 20
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        # The group that owns /dev/kvm on the nodes.
        supplementalGroups: [108]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: pull
          image: registry.example.com/cinderbox:0.1.0
          args: [snapshot, pull, "registry.example.com/snapshots/app:1", app]
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 640Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/cinderbox}
      containers:
        - name: sandbox
          image: registry.example.com/cinderbox:0.1.0
          args:
            - run
            - --from=app
            # The size that the resources below allow for. A snapshot of another size is refused.
            - --cpus=1
            - --memory=512M
            - --timeout=1h
            - --report=/dev/termination-log
            - --
            - python3
            - -c
            - print(6 * 7)
          resources:
            requests: {cpu: "1", memory: 640Mi}
            limits: {memory: 640Mi, devices.kubevirt.io/kvm: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/cinderbox}
      volumes:
        # For the snapshot, and what the guest writes.
        - name: store
          emptyDir: {sizeLimit: 8Gi}
