# A second barrier behind vmtool's own rules. Nothing can connect to a sandbox's pod, and the pod reaches only the
# cluster's DNS and public addresses. Clients come in through the kubelet, which no policy restricts.
#
# Add a rule for each private host that your sandboxes are allowed to reach. If they need no network, remove `egress`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vmtool-sandboxes
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vmtool
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
      ports:
        - { protocol: UDP, port: 53 }
        - { protocol: TCP, port: 53 }
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock:
            cidr: 2000::/3
      ports:
        - protocol: TCP
