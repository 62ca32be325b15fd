# Definitions of the kinds of kubernetes-sigs/agent-sandbox, written from its API reference for v1beta1. They have only
# the fields that vmtool and deploy/kubernetes use, with the published types, required fields and choices, so the API
# server refuses any other. The tests check the template's pod spec by running it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxclaims.extensions.agents.x-k8s.io
spec:
  group: extensions.agents.x-k8s.io
  names: { kind: SandboxClaim, plural: sandboxclaims }
  scope: Namespaced
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: { status: {} }
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [warmPoolRef]
              properties:
                warmPoolRef: { type: object, required: [name], properties: { name: { type: string } } }
                lifecycle:
                  type: object
                  properties:
                    shutdownTime: { type: string, format: date-time }
                    shutdownPolicy: { type: string, enum: [Delete, DeleteForeground, Retain] }
                    ttlSecondsAfterFinished: { type: integer, minimum: 0 }
            status:
              type: object
              properties:
                conditions: { type: array, items: { type: object, x-kubernetes-preserve-unknown-fields: true } }
                sandbox: { type: object, properties: { name: { type: string } } }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxtemplates.extensions.agents.x-k8s.io
spec:
  group: extensions.agents.x-k8s.io
  names: { kind: SandboxTemplate, plural: sandboxtemplates }
  scope: Namespaced
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [podTemplate]
              properties:
                networkPolicyManagement: { type: string, enum: [Managed, Unmanaged] }
                podTemplate:
                  type: object
                  required: [spec]
                  properties:
                    metadata:
                      type: object
                      properties:
                        labels: { type: object, additionalProperties: { type: string } }
                        annotations: { type: object, additionalProperties: { type: string } }
                    spec: { type: object, x-kubernetes-preserve-unknown-fields: true }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxwarmpools.extensions.agents.x-k8s.io
spec:
  group: extensions.agents.x-k8s.io
  names: { kind: SandboxWarmPool, plural: sandboxwarmpools }
  scope: Namespaced
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [sandboxTemplateRef]
              properties:
                replicas: { type: integer, minimum: 0 }
                sandboxTemplateRef: { type: object, required: [name], properties: { name: { type: string } } }
---
# vmtool reads only a sandbox's annotations.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxes.agents.x-k8s.io
spec:
  group: agents.x-k8s.io
  names: { kind: Sandbox, plural: sandboxes }
  scope: Namespaced
  versions:
    - { name: v1beta1, served: true, storage: true, schema: { openAPIV3Schema: { type: object } } }
