# The rights that a client needs in the namespace of its sandboxes. Bind the role to your own users as well, or instead.
#
# Whoever can create pods in a namespace can read all of its Secrets, so give the sandboxes a namespace of their own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vmtool-client
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vmtool-client
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, watch, delete]
  # The API server checks a WebSocket against `get`, and from version 1.35 also against `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vmtool-client
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vmtool-client
subjects:
  - kind: ServiceAccount
    name: vmtool-client
