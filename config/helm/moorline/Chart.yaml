apiVersion: v2
name: moorline
description: Pod subnets, DNS names and edge autonomy for Kubernetes nodes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.33.0-0"
keywords: [edge, dns, networking]
