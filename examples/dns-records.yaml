# Mail records beside whatever else the name has. The DnsProvider's allowedTypes must list MX and TXT.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: mail
  namespace: default
spec:
  names: [corp.example.com]
  ttl: 3600
  source:
    records:
      - {type: MX, values: ["10 mail.example.com"]}
      - {type: TXT, values: ["v=spf1 mx -all"]}
