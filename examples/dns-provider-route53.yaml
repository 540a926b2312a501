# A hosted zone in Route 53. The Secret is in the operator's namespace, and holds AWS_ACCESS_KEY_ID
# and AWS_SECRET_ACCESS_KEY. Leave out credentialsSecretRef to use the standard credential chain.
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: aws
spec:
  zones: [cloud.example.com]
  namespaceSelector: {}
  # Changes nothing yet. Review the changes with `moorline plan`, and then remove this line.
  dryRun: true
  route53:
    hostedZoneID: Z0000000EXAMPLE
    credentialsSecretRef: {name: aws}
    # Remove this line to reach Amazon.
    endpoint: https://route53.example.com
