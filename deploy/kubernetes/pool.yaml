# A warm pool for kubernetes-sigs/agent-sandbox. Clients use it with `pool = "vmtool"` in their [kubernetes] table.
#
# Replace the image with yours. The sizes are those of the default VM: 2 CPUs, 4G of memory and 10G of disk. For another
# VM, copy them from `vmtool kubernetes manifest`, change the options of `vmtool setup`, and give clients the same sizes.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  name: vmtool
spec:
  # network-policy.yaml covers these pods.
  networkPolicyManagement: Unmanaged
  podTemplate:
    metadata:
      labels:
        app.kubernetes.io/name: vmtool
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vmtool
          image: registry.example.com/vmtool:latest
          command: [vmtool, kubernetes, entrypoint, --idle-timeout=10m, --pooled]
          lifecycle:
            # This makes the snapshot from which the VM starts.
            postStart:
              exec:
                command: [vmtool, setup, --backend=kvm, --cpus=2, --memory=4G, --disk=10G]
          # A network secret NAME goes into the variable VMTOOL_SECRET_NAME, with a `secretKeyRef`.
          env:
            - { name: HOME, value: /home/vmtool }
            - { name: USER, value: vmtool }
            - name: VMTOOL_POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          resources:
            requests: { cpu: "2", memory: 4608Mi, ephemeral-storage: 12288Mi, devices.kubevirt.io/kvm: "1" }
            limits: { memory: 4608Mi, devices.kubevirt.io/kvm: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: home, mountPath: /home/vmtool }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  name: vmtool
spec:
  replicas: 4
  sandboxTemplateRef:
    name: vmtool
