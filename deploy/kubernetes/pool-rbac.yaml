# The rights that a client needs if it takes its pods from a warm pool. It then needs nothing from rbac.yaml.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vmtool-pool-client
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vmtool-pool-client
rules:
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxclaims]
    verbs: [create, list, watch, patch, delete]
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vmtool-pool-client
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vmtool-pool-client
subjects:
  - kind: ServiceAccount
    name: vmtool-pool-client
